"""The contests at small sizes: right outputs pass their checks and wrong ones do not."""

import math
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bench import (
    adapters,
    auto,
    backward,
    blocks,
    deepseek_v4,
    grouped,
    kernels,
    pipelines,
    prompts,
    sampling,
    serving,
)
from bench import contest as contests
from bench.accuracy import gap, wrong_picks
from bench.case import OURS, Case, Options
from bench.contest import Contest, race
from bench.peers import NotInstalled
from bench.runner import run_cases
from bench.sources import RANDOM, Example, WideCodes
from sparse_attn.evals.text import standard_library_text

CPU = Options(torch.device("cpu"))
SMALL = [
    (kernels.prefill, {"keys": 2100, "heads": 3, "queries": 5}),
    (kernels.decode, {"batch": 2, "tokens": 2, "heads": 3, "keys": 2112}),
    (deepseek_v4.prefill, {"keys": 512, "heads": 3, "topk": 64, "queries": 5}),
    (deepseek_v4.decode, {"batch": 2, "heads": 3, "topk": 64, "keys": 512}),
    (backward.sparse_mla, {"keys": 2100, "heads": 3, "queries": 5}),
    (backward.block_sparse, {"keys": 384, "blocks": 2}),
    (grouped.qwen4, {"batch": 2, "queries": 1, "keys": 3072}),
    (grouped.minimax, {"batch": 2, "queries": 1, "keys": 3072}),
    (kernels.scores, {"keys": 300, "queries": 20}),
    (kernels.paged_scores, {"batch": 3, "keys": 256}),
    (kernels.topk, {"rows": 3, "keys": 4096}),
    (kernels.act_quant, {"rows": 40, "width": 256}),
    (adapters.flash_mla_sparse_fwd, {"keys": 2100, "heads": 3, "queries": 5}),
    (adapters.flash_mla_with_kvcache, {"batch": 2, "heads": 3, "keys": 2112}),
    (adapters.fp8_mqa_logits, {"keys": 300, "queries": 20}),
    (adapters.fp8_paged_mqa_logits, {"batch": 3, "keys": 256}),
    (adapters.fast_topk_v2, {"rows": 3, "keys": 4096}),
    (adapters.fast_topk_transform_fused, {"rows": 3, "keys": 4096}),
    (adapters.act_quant, {"rows": 40, "width": 256}),
    (adapters.dense_decode, {"batch": 2, "keys": 128, "heads": 3}),
    (blocks.gated_decode, {"batch": 2, "keys": 1024, "budget": 384, "block_size": 64, "untrained": 1}),
    (
        auto.auto_budget,
        {"batch": 2, "queries": 1, "keys": 2048, "budget": 768, "block_size": 16, "sampled": 1},
    ),
    (sampling.layer_step, {"batch": 2, "queries": 1, "keys": 2048, "heads": 2, "untrained": 1}),
    (serving.fp8_gqa, {"batch": 2, "queries": 2, "keys": 512, "budget": 256}),
    (prompts.selected, {"keys": 256, "budget": 192, "block_size": 16}),
    (prompts.padded, {"keys": 256, "budget": 192, "block_size": 16, "union": 110}),
    (prompts.fp8_cache, {"keys": 256, "budget": 192, "block_size": 64}),
    (prompts.windowed, {"keys": 256, "window": 100}),
    (pipelines.prefill, {"keys": 4096, "heads": 2, "queries": 3}),
    (pipelines.decode, {"batch": 2, "keys": 4096, "heads": 2}),
    (pipelines.prefill, {"keys": 8192, "heads": 2, "queries": 3, "candidates": 4096}),
    (pipelines.decode, {"batch": 2, "keys": 8192, "heads": 2, "candidates": 4096}),
    (pipelines.decode, {"batch": 2, "keys": 8192, "heads": 2, "candidates": 4096, "source": WideCodes()}),
]


@pytest.mark.parametrize(("build", "params"), SMALL)
def test_a_check_passes_our_output_and_refuses_its_rows_swapped(build, params):
    torch.manual_seed(0)
    contest = build("auto", **params)
    outputs = contest.ours()
    contest.check(OURS, outputs)
    for spoiled in range(len(outputs)):
        swapped = [
            out[torch.arange(len(out)).roll(1)] if i == spoiled else out for i, out in enumerate(outputs)
        ]
        with pytest.raises(ValueError, match="wrong output"):
            contest.check(OURS, tuple(swapped))


@pytest.mark.slow
def test_the_example_models_picks_cluster_and_its_gate_finds_them(tmp_path):
    (tmp_path / "text.txt").write_text(standard_library_text()[:100_000], encoding="utf-8")
    recalls = []
    for source in (RANDOM, Example(tmp_path / "text.txt")):
        contest = pipelines.prefill("auto", keys=4096, heads=2, queries=4, candidates=2560, source=source)
        recalls.append(contest.check(OURS, contest.ours())["recall"])
    assert recalls[1] > recalls[0] + 0.1


def test_repeated_low_and_wild_picks_are_wrong():
    scores = torch.tensor([[5.0, 4, 3, 3, 3, 1]])
    assert wrong_picks(torch.tensor([[4, 0, 1, 2]]), scores) == 0
    for picks in ([0, 0, 1, 2], [0, 1, 2, 5], [-1, 1, 2, 3], [0, 1, 2, 99]):
        assert wrong_picks(torch.tensor([picks]), scores) == 0.25


def test_padding_is_right_only_for_what_a_row_lacks():
    scores = torch.tensor([[5.0, 4, -math.inf, -math.inf]])
    assert wrong_picks(torch.tensor([[0, 1, -1, -1]]), scores) == 0
    for picks in ([0, -1, -1, -1], [0, 1, 2, -1]):
        assert wrong_picks(torch.tensor([picks]), scores) == 0.25


def test_only_sides_with_right_outputs_are_timed(monkeypatch):
    monkeypatch.setattr(contests, "Captured", lambda run: SimpleNamespace(outputs=run()))
    monkeypatch.setattr(contests, "median_microseconds", lambda calls: dict.fromkeys(calls, 1.0))
    ones = torch.ones(1, 4)

    def absent():
        raise NotInstalled

    contest = Contest(
        ours=lambda: (ones,),
        peers={"nan": lambda: lambda: (ones * math.nan,), "absent": absent, "right": lambda: lambda: (ones,)},
        judge=lambda out: {"gap": gap(out, ones)},
        limits={"gap": 0},
        peer_limits={"gap": 0},
        work={"flops": 5},
        peer_work={"flops": 2},
    )
    results = race(lambda backend: contest, CPU)
    assert {side: set(figures) for side, figures in results.items()} == {
        OURS: {"gap", "flops", "us"},
        "nan": {"error"},
        "right": {"gap", "flops", "us"},
    }
    assert (results[OURS]["flops"], results["right"]["flops"]) == (5, 2)


class KillsItsWorker:
    def __reduce__(self):
        return os._exit, (1,)


def test_a_case_that_kills_its_worker_does_not_stop_the_next():
    cases = [Case(KillsItsWorker(), {}), Case(partial(race, kernels.act_quant), {"rows": 1})]
    crashed, raised = (results[OURS]["error"] for results in run_cases(cases, CPU))
    assert crashed.startswith("BrokenProcessPool")
    assert "width" in raised


@pytest.mark.gpu
def test_a_race_times_the_graph_that_it_checked():
    ours = race(kernels.act_quant, Options(torch.device("cuda")), rows=64, width=256)[OURS]
    assert ours["gap"] == 0
    assert ours["us"] > 0
