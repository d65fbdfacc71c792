"""``examples/continuous_batching.py``."""

import re

import pytest
import torch

from examples.continuous_batching import Request, main, serve
from sparse_attn.hf import runner
from tests.hf.test_families import make, with_budget


@pytest.mark.parametrize("name", ["llama", "deepseek_v32"])
def test_each_request_gets_the_text_of_generate(tokens, monkeypatch, name):
    monkeypatch.setattr(runner, "can_replay", lambda model: True)  # a CPU then runs the graph's padded batch
    model, sizes = with_budget(make(name), 208), [(250, 3), (5, 9), (1, 1), (129, 6), (70, 4)]
    requests = [Request(tokens(1, length, seed=length)[0].tolist(), new) for length, new in sizes]
    stop = model.generate(torch.tensor([requests[1].prompt]), max_new_tokens=5, do_sample=False)[0, -1].item()
    finished = list(serve(model, requests, pool_tokens=448, max_sequences=3, chunk=128, stop_ids=[stop]))
    assert len(finished) == len(requests) and finished != requests and len(requests[1].output) <= 5
    for request in requests:
        options = {"max_new_tokens": request.max_new_tokens, "do_sample": False, "eos_token_id": stop}
        expected = model.generate(torch.tensor([request.prompt]), **options)[0].tolist()
        assert request.prompt + request.output == expected


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="needs 128 tokens, and the pool has 64"):
        list(serve(with_budget(make("llama"), 208), [Request([1] * 60, 5)], pool_tokens=64))


@pytest.mark.slow
def test_the_example_model_finds_every_code(capsys):
    main()
    assert len(re.findall(r"is (\d{5})\. \| \1", capsys.readouterr().out)) == 6
