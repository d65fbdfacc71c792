"""Running ``sparse-attn serve`` on a CPU, and what ``sparsify`` says that it should answer."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
START_SECONDS = 600

ENVIRONMENT = {
    # By default vLLM finds its address by routing to a public one, and reports its usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # The CUDA wheel then runs on a CPU: see cpu_worker.py.
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": str(ROOT),
}
ON_A_CPU = [
    "--worker-cls=tests.vllm.cpu_worker.Worker",
    "--enforce-eager",
    '--compilation-config={"custom_ops": ["none"]}',
    "--kv-cache-memory-bytes=256M",
    "--max-num-seqs=16",
]


class Server:
    def __init__(self, model, port, log):
        import openai  # which comes with vLLM

        self.model, self.port, self.log = str(model), port, log
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def complete(self, prompt, tokens=4, **options):
        """Continue a list of token ids greedily."""
        body = {"return_token_ids": True, "ignore_eos": True}
        return self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=tokens,
            temperature=0,
            logprobs=0,
            extra_body=body,
            **options,
        )

    def complete_at_once(self, prompts, tokens=4):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda prompt: self.complete(prompt, tokens), prompts))

    def metric(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", response.read().decode(), re.M)))

    def is_ready(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
            return True
        return False


@contextmanager
def serving(folder, model, *flags, main="sparse_attn.cli"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Server(model, port, folder / f"{port}.log")
    ours = [f"--port={port}", "--return-tokens-as-token-ids"]
    with server.log.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", main, "serve", *map(str, (model, *ON_A_CPU, *ours, *flags))],
            env=os.environ | ENVIRONMENT,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not server.is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the server did not start:\n{server.log.read_text()[-20_000:]}", pytrace=False)
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@torch.no_grad()
def errors(model, prompt, completion):
    """Return how far each served log-probability is from ``model``'s."""
    (choice,) = completion.choices
    tokens = torch.tensor(choice.token_ids)
    logits = model(torch.tensor([prompt + choice.token_ids[:-1]]), logits_to_keep=len(tokens)).logits[0]
    expected = logits.float().log_softmax(1).gather(1, tokens[:, None])[:, 0]
    return (torch.tensor(choice.logprobs.token_logprobs) - expected).abs()
