import pytest
import torch

from bench import peers


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def on(device):
    """Make tensors on each device in turn."""
    with device:
        yield device


@pytest.fixture
def binary():
    """Call one of the loaders in ``bench.peers``, or skip. Tensors are made on the GPU."""

    def load(loader):
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("the peers' binaries are Hopper's")
        try:
            return loader()
        except peers.NotInstalled as absent:
            pytest.skip(f"needs {absent}")

    with torch.device("cuda"):
        yield load


@pytest.fixture
def exact():
    """Attention of one query [H, 576] in float64: the output, the LSE and the highest logit."""

    def attend(query, keys, scale, cap=0.0):
        logits = query.double() @ keys.double().T * scale
        logits = cap * torch.tanh(logits / cap) if cap else logits
        peaks = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).amax(-1)
        return logits.softmax(-1) @ keys[:, :512].double(), logits.logsumexp(-1), peaks

    return attend
