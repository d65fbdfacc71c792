import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from sparse_attn.cli import main
from sparse_attn.evals import EXAMPLE_MODEL, cost, speed
from sparse_attn.hf import forced, load_tokenizer
from sparse_attn.hf.forced import ForcedRun
from sparse_attn.hf.source import ModelSource

SHORT = ["--input-lengths", "24", "--output-lengths", "2"]


@pytest.fixture(autouse=True)
def _one_stock_mode(monkeypatch):
    """On a GPU there would be three, of which one takes a minute to compile."""
    monkeypatch.setattr(speed, "stock_modes", lambda _: [forced.DYNAMIC])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "runs.jsonl"


@pytest.fixture
def run(capsys, out):
    def run(*flags, model=EXAMPLE_MODEL):
        status = main(["bench", "--model", str(model), "--out", str(out), *map(str, flags)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def llama(tmp_path):
    folder = tmp_path / "[red]\x1b[2J"  # markup to rich, an order to a terminal
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=4096, max_position_embeddings=48, **sizes)).save_pretrained(
        folder
    )
    for file in EXAMPLE_MODEL.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def records(out):
    return [json.loads(line, parse_constant=pytest.fail) for line in out.read_text().splitlines()]


def test_each_case_is_appended_as_a_line(run, out, llama):
    out.write_text('{"no": "line end"}')
    lists = ["--batch-sizes", 2, 1, 2, "--output-lengths", 3, 1]
    status, table, _ = run("--gate", "mean", "--budget", 64, *lists, model=llama)
    assert status == 0 and "[red]\\x1b[2J" in table and "\x1b" not in table

    earlier, *lines = records(out)
    assert earlier == {"no": "line end"}
    cases = [(line["batch_size"], line["input_length"], line["output_length"]) for line in lines]
    assert cases == [(1, 45, 1), (1, 45, 3), (2, 45, 1), (2, 45, 3)]  # the model reads 48 tokens
    last = lines[-1]
    assert (last["model"], last["check"], last["versions"]["torch"][:2]) == (str(llama), None, "2.")
    assert last["settings"] == {
        "budget": 64,
        "gate": "mean",
        "candidates": None,
        "indexer": None,
        "reuse": 1,
        "kv_cache": "auto",
        "without_indexer": False,
    }
    keys_and_values = 2 * (2 * 48 * 64) * getattr(torch, last["dtype"]).itemsize
    assert last["dense"]["cache_bytes"] == pytest.approx(keys_and_values, abs=8)  # and a counter
    for side in (last["dense"], last["sparse"]):
        assert side["attention"] in table and f"{1000 * side['decode_step_seconds']:,.3f}" in table


def test_times_leave_out_the_warm_up(run, out, llama, monkeypatch):
    """On this clock a pass takes a second for each position, and a model's first three take an hour more."""
    now, passes, forward = [0.0], [], LlamaForCausalLM.forward

    def timed(model, input_ids, **kwargs):
        passes.append(id(model))
        now[0] += input_ids.shape[1] + 3600 * (passes.count(id(model)) <= 3)
        return forward(model, input_ids, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", timed)
    monkeypatch.setattr(cost, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(speed, "ROUNDS", 1)
    assert run("--gate", "mean", "--batch-sizes", 3, *SHORT, model=llama)[0] == 0
    for side in map(records(out)[0].get, ("dense", "sparse")):
        assert (side["prefill_seconds"], side["prefill_tokens_per_second"]) == (24, 3)
        assert (side["decode_step_seconds"], side["decode_tokens_per_second"]) == (1, 3)


def test_the_check_passes_within_the_budget_and_fails_far_beyond_it(run, out):
    assert run("--check", "--budget", 26, *SHORT)[0] == 0
    status, table, err = run("--check", "--budget", 2, "--tolerance", 0.1, *SHORT)
    assert status == 1 and "FAILED" in table and "at most 0.1, got 1 of 1 cases" in err
    covered, starved = (line["check"] for line in records(out))
    assert covered["passed"] and not starved["passed"]
    for phase in ("prefill", "decode"):
        assert covered[phase]["mean_kl"] < 0.01 and starved[phase]["mean_kl"] > 0.1


def test_nan_fails_the_check_and_is_written_as_null(run, out, llama, monkeypatch):
    decode = ForcedRun.decode
    monkeypatch.setattr(ForcedRun, "decode", lambda self: (step * torch.nan for step in decode(self)))
    assert run("--gate", "mean", "--check", *SHORT, model=llama)[0] == 1
    check = records(out)[0]["check"]
    assert (check["passed"], check["decode"]["mean_kl"]) == (False, None)


@pytest.mark.parametrize("check", [False, True])
def test_too_little_memory_spoils_one_side_of_one_case(run, out, llama, monkeypatch, check):
    warm_up, written = ForcedRun.warm_up, []

    def greedy(self):
        written.append(len(records(out)))
        if len(written) == 1:
            torch.empty(2**60, dtype=torch.uint8, device=self._model.device)
        warm_up(self)

    monkeypatch.setattr(ForcedRun, "warm_up", greedy)
    status, table, _ = run("--gate", "mean", "--batch-sizes", 1, 2, *SHORT, *["--check"] * check, model=llama)
    assert status == check and "out of memory" in table
    assert written == [0, 0, 1, 1]  # the first line was on disk when the second case began
    errors = [line[side]["error"] for line in records(out) for side in ("dense", "sparse")]
    assert errors == ["out of memory", None, None, None]
    if check:
        assert [line["check"]["passed"] for line in records(out)] == [False, True]


def test_other_faults_are_not_taken_for_too_little_memory(run, llama, monkeypatch):
    monkeypatch.setattr(ForcedRun, "warm_up", lambda _: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative"):
        run("--gate", "mean", *SHORT, model=llama)


def test_rows_are_different_passages_and_the_same_in_any_sweep():
    case, tokenizer = speed.Case(3, 20, 2), load_tokenizer(EXAMPLE_MODEL)
    alone, among = (
        speed.Prompts.enough_for([case, *more], tokenizer) for more in ([], [speed.Case(9, 99, 1)])
    )
    assert alone.rows(case).equal(among.rows(case)) and len(alone.rows(case).unique(dim=0)) == 3
    short = speed.Prompts(start=torch.tensor([9]), text=torch.arange(5))
    assert short.rows(speed.Case(2, 3, 1)).tolist() == [[9, 1, 2, 3], [9, 0, 1, 2]]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--input-lengths", 8, 32760, "--output-lengths", 9], "limit of 32,768 tokens, got 32,760 + 9"),
        (["--output-lengths", 32768], "limit of 32,768 tokens"),
        (["--tolerance", 1], "add --check"),
        (["--gate", "absent"], "--gate must be"),
        (["--gate", "mean", "--candidates", 64], "at least the budget"),
        (["--out", EXAMPLE_MODEL], "Is a directory"),
        (["--out", EXAMPLE_MODEL / "absent" / "runs.jsonl"], "No such file"),
    ],
)
def test_mistakes_are_one_line_before_the_weights_load(run, out, monkeypatch, flags, reason):
    monkeypatch.setattr(ModelSource, "model", lambda _: pytest.fail("the weights were loaded"))
    status, table, err = run(*flags)
    assert (status, table, err.count("\n")) == (1, "", 1) and reason in err and not out.exists()


@pytest.mark.parametrize("flag", ["--batch-sizes", "--input-lengths", "--output-lengths"])
@pytest.mark.parametrize("count", [0, -1])
def test_lists_hold_positive_integers(run, capsys, flag, count):
    with pytest.raises(SystemExit, match="2"):
        run(flag, 1, count)
    assert f"{flag}: must be a positive integer, got '{count}'" in capsys.readouterr().err


def test_each_phase_of_the_dense_side_counts_at_its_fastest(run, out, llama, monkeypatch):
    seconds = {"dynamic": (1, 8), "static": (4, 2)}  # of prefill and of a step
    time = speed._time

    def clocked(run, side, *rest):
        prefill, step = seconds[side.cache]
        return replace(time(run, side, *rest), prefill_seconds=prefill, decode_step_seconds=step)

    monkeypatch.setattr(speed, "_time", clocked)
    monkeypatch.setattr(speed, "stock_modes", lambda _: [forced.DYNAMIC, forced.STATIC])
    monkeypatch.setattr(forced, "can_replay", lambda _: False)
    assert run("--gate", "mean", *SHORT, model=llama)[0] == 0
    dense = records(out)[0]["dense"]
    assert (dense["prefill_seconds"], dense["prefill_mode"]) == (1, "dynamic")
    assert (dense["decode_step_seconds"], dense["decode_mode"], dense["cache"]) == (2, "static", "static")


@pytest.mark.gpu
def test_every_mode_runs_and_the_graph_is_captured_before_the_clock_starts(run, out, llama, monkeypatch):
    time, before = speed._time, []
    monkeypatch.setattr(speed, "_time", lambda run, *rest: before.append(run.replays) or time(run, *rest))
    monkeypatch.setattr(speed, "stock_modes", forced.stock_modes)
    assert run("--check", "--gate", "mean", "--dtype", "bfloat16", *SHORT, model=llama)[0] == 0
    assert before == [False, False, True, True]
    (line,) = records(out)
    assert line["sparse"]["cuda_graph"] and line["dense"]["prefill_peak_bytes"] > 0


def test_lines_are_not_appended_to_another_kind_of_file(run, out):
    out.write_text('{\n "a": "config"\n}')
    status, _, err = run(*SHORT)
    assert status == 1 and "another kind of file" in err and out.read_text() == '{\n "a": "config"\n}'
