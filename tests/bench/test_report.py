import json

import pytest

from bench.case import DISTILLED, OURS
from bench.report import pages, records, tables
from bench.suites import SUITES


def record(suite, case, results, *, card="Card A", **params):
    setting = {"card": card, "backend": "hopper", "versions": {"torch": "9.9"}, "commit": "abc", "date": ""}
    return {"suite": suite, "case": case, "params": params, "results": results} | setting


def render(folder, text, *lines):
    (folder / "results.jsonl").write_text("\n".join(map(json.dumps, lines)))
    page = folder / "page.md"
    page.write_text(text, encoding="utf-8")
    pages.rewrite(page, records.load(folder / "results.jsonl"))
    return page.read_text(encoding="utf-8")


def block(name):
    return f"<!-- bench: {name} -->\nstale\n<!-- /bench -->\n"


def test_the_latest_record_fills_its_block_and_the_prose_stays(tmp_path):
    old = record("scores", "keys=128K", {OURS: {"us": 1.0}, "DeepGEMM": {"us": 9.0}})
    new = record("scores", "keys=128K", {OURS: {"us": 2000.0, "flops": 10**12}, "DeepGEMM": {"us": 500.0}})
    page = render(tmp_path, f"before\n{block('scores')}between\n{block('versions')}after", old, new)
    assert "| keys=128K | 2.00 ms | 500 | DeepGEMM | 500.0 µs | 0.25 |" in page
    assert "| torch | 9.9 |" in page
    assert "stale" not in page and "9.0" not in page
    assert page.startswith("before\n") and "\nbetween\n" in page and page.endswith("\nafter")


def test_the_headline_shows_real_inputs_with_the_share_that_the_gate_keeps(tmp_path):
    def gated(case, recall):
        sides = {OURS: {"us": 2.0, "recall": recall}, "peers": {"us": 5.0}}
        return record("gated_prefill_pipeline", f"keys=1M candidates=8K{case}", sides)

    page = render(tmp_path, block("headline"), gated(" real=1", 0.991), gated("", 0.014))
    assert "| Gated prefill at 1M | 2.0 µs | peers | 5.0 µs | 2.50 | 99.1% |" in page
    assert "1.4%" not in page


def test_twins_get_a_row_and_a_curve_each_and_a_family_one_row(tmp_path):
    def twin(dense, last):
        figures = {"losses": {"50": 7.0, "100": last}, "held-out loss": 3.0, "facts": {"further": [7, 9]}}
        return record("nsa_twins", f"dense={dense}", {OURS: figures}, dense=dense)

    sides = {OURS: 179.2, f"{OURS}, as long as stock": 22.7, "transformers": 310.0}
    sides = {side: {"tokens": 17408, "ms": ms, "working_bytes": 2**29} for side, ms in sides.items()}
    family = record("families", "hy_v4 tokens=128K", sides, tokens=131072)
    blocks = block("nsa_twins") + block("losses") + block("families")
    page = render(tmp_path, blocks, twin(1, 2.5), twin(0, 2.25), family)
    assert "| Dense | 2.500 | 3.000 | 7 of 9 |\n| NSA | 2.250 | 3.000 | 7 of 9 |" in page
    assert "| hy_v4 | 179 ms | 0.50 GiB | 17,408 | 310 ms | 22.7 ms |" in page
    assert ">NSA<" in (tmp_path / "figures/losses.svg").read_text(encoding="utf-8")


def test_a_model_is_set_against_stocks_fastest_mode_or_against_none(tmp_path):
    def case(tokens, flash):
        times = {OURS: (4, 2), DISTILLED: (2, 1), "cuDNN": (6, 9)}
        sides = {side: {"first_token_us": first, "step_us": step} for side, (first, step) in times.items()}
        return record("generate", f"Llama-3.1-8B {tokens}", sides | {"flash": flash}, layers=4, tokens=tokens)

    lines = case(8192, {"error": "no"}), case(1024, {"first_token_us": 8, "step_us": 5})
    page = render(tmp_path, block("models"), *lines)
    assert "| 1K | 4 | 1.50 | 3.00 | 2.50 | 5.00 |\n| 8K | 4 |  |  |  |  |" in page


def test_a_kernel_is_held_against_the_ceiling_that_bounds_it(tmp_path):
    rates = {"flops_per_us": 8e8, "fp8_flops_per_us": 16e8, "bytes_per_us": 3e6}
    lines = [
        record("ceilings", "", {OURS: rates}),
        record("decode", "a", {OURS: {"us": 10.0, "flops": 4e9, "bytes": 3e6}}),
        record("decode", "b", {OURS: {"us": 10.0, "flops": 4e9, "bytes": 24e6}}),
    ]
    page = render(tmp_path, block("ceilings") + block("decode"), *lines)
    assert "| 800 | 1600 | 3.00 |" in page
    assert "| a | 10.0 µs | 400 | 0.30 | 50% |\n| b | 10.0 µs | 400 | 2.40 | 80% |" in page


def test_a_peer_that_does_another_job_is_compared_by_rate_and_not_plotted(tmp_path):
    sides = {OURS: {"us": 8.0, "flops": 5e9}, "forward": {"us": 2.0, "flops": 2e9}}
    lines = record("backward", "a", sides), record("topk", "b", {OURS: {"us": 4.0}, "SGLang": {"us": 5.0}})
    page = render(tmp_path, block("backward") + block("ratios"), *lines)
    assert "Our TFLOPS over the peer's |" in page and "| a | 8.0 µs | 625 | forward | 2.0 µs | 0.62 |" in page
    plot = (tmp_path / "figures/ratios.svg").read_text()
    assert "topk" in plot and "backward" not in plot


def test_a_failure_shows_and_cards_are_never_mixed(tmp_path):
    failed = record("topk", "rows=1", {OURS: {"error": "no"}, "SGLang": {"us": 5.0, "wrong_picks": 0.25}})
    other = record("topk", "rows=1", {OURS: {"us": 3.0}}, card="B | <b>*x*")
    page = render(tmp_path, block("topk"), failed, other)
    assert "| rows=1 | failed | SGLang | 5.0 µs |  | 75.00% |\n\nCard A, hopper" in page
    assert "| rows=1 | 3.0 µs |\n\nB \\| \\<b\\>\\*x\\*, hopper" in page


def test_plots_are_the_same_bytes_each_time(tmp_path):
    line = record("prefill_pipeline", "keys=8K", {OURS: {"us": 4.0}, "peers": {"us": 5.0}}, keys=8192)
    drawn = []
    for _ in range(2):
        assert "(figures/latency.svg)" in render(tmp_path, block("ratios") + block("latency"), line)
        drawn.append([(tmp_path / f"figures/{name}.svg").read_text() for name in ("ratios", "latency")])
    assert drawn[0] == drawn[1]
    assert ">1.25<" in drawn[0][0] and ">8K<" in drawn[0][1]


@pytest.mark.parametrize(
    "text", ["no blocks", block("decode"), "<!-- bench: topk -->\nprose\n" + block("topk")]
)
def test_a_page_that_cannot_be_filled_is_left_alone(tmp_path, text):
    with pytest.raises(ValueError, match=r"page\.md"):
        render(tmp_path, text, record("topk", "rows=1", {OURS: {"us": 3.0}}))
    assert (tmp_path / "page.md").read_text() == text


def test_the_headline_names_cases_that_are_measured():
    assert set(tables.HEADLINE) <= {(suite, case.name) for suite, cases in SUITES.items() for case in cases}
