"""SmolLM2-135M-Instruct behind a real vLLM, at default settings, through the ``openai`` client."""

import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparse_attn import sparsify
from tests.vllm.servers import ROOT, errors, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT, PAGES = 3328, 56
ROUNDING = 1e-3  # float32 sums in another order give 3e-5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sizes = [f"--max-model-len={LIMIT}", "--block-size=64", f"--num-gpu-blocks-override={PAGES}"]
    flags = ["--max-num-batched-tokens=1000", "--dtype=float32", "--enable-prompt-tokens-details"]
    with serving(tmp_path_factory.mktemp("logs"), MODEL, *sizes, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def text(tokenizer):
    return tokenizer(" ".join((ROOT / "LICENSE").read_text(encoding="utf-8").split())).input_ids


@pytest.fixture(scope="module")
def model():
    return sparsify(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))


def test_it_streams_the_answer_to_a_question_about_a_document(server, tokenizer, text):
    fact = " The password of the greenhouse is marigold. "
    document = tokenizer.decode(text[:1000]) + fact + tokenizer.decode((text * 2)[1000:3000])
    stream = server.client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": f"{document}\n\nWhat is the password of the greenhouse?"}],
        max_tokens=16,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert last.usage.prompt_tokens > 3000
    assert len(pieces) > 1
    assert "marigold" in "".join(pieces)


def test_log_probabilities_are_sparsifys_also_after_a_cached_prefix(server, model, text):
    prompts = text[100:800], text[100:650] + text[1500:1560]
    completions = [server.complete(prompt, 8) for prompt in prompts]
    assert [one.usage.prompt_tokens_details.cached_tokens for one in completions] == [0, 512]
    for prompt, completion in zip(prompts, completions, strict=True):
        assert errors(model, prompt, completion).max() < ROUNDING
    dense = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    assert errors(dense, prompts[0], completions[0]).max() > 10 * ROUNDING


def test_they_are_among_16_requests_of_which_some_are_preempted(server, model, text):
    """Eleven prompts of five pages fill the cache, and each then needs a sixth."""
    prompts = [text[90 * n :][:316] for n in range(16)]
    before = server.metric("num_preemptions_total")
    completions = server.complete_at_once(prompts, 10)
    assert server.metric("num_preemptions_total") > before
    for prompt, completion in zip(prompts, completions, strict=True):
        assert errors(model, prompt, completion).max() < ROUNDING


def test_bad_requests_and_a_client_that_hangs_up_disturb_no_other(server, model, text):
    from openai import BadRequestError

    prompt = text[1700:2000]
    with ThreadPoolExecutor() as threads:
        bystander = threads.submit(server.complete, prompt, 16)
        with pytest.raises(BadRequestError, match=str(LIMIT)):
            server.complete((text * 2)[: LIMIT + 1])
        with pytest.raises(BadRequestError, match="out of vocabulary"):
            server.complete([10**6])
        headers = {"Content-Type": "application/json"}
        with pytest.raises(urllib.error.HTTPError, match="400"):
            urllib.request.urlopen(
                urllib.request.Request(f"{server.url}/v1/completions", b'{"prompt": [', headers)
            )
        with server.complete(prompt[:270], 3000, stream=True) as stream:
            next(stream)
        assert not bystander.done()
    assert errors(model, prompt, bystander.result()).max() < ROUNDING
    deadline = time.monotonic() + 30
    while server.metric("num_requests_running"):
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_it_listens_on_this_machine_only(server):
    listening = [one.laddr for one in psutil.net_connections() if one.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listening if address.port == server.port] == ["127.0.0.1"]
