import pytest
import torch


@pytest.fixture(autouse=True)
def _on_tritons_device(triton_device):
    torch.manual_seed(0)
    torch.set_default_device(triton_device)
    yield
    torch.set_default_device(None)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["sm_90a", "sm_86", "gfx942"])
def any_gpu(request, monkeypatch, triton_device):
    """Take the tiles and the FP8 arithmetic of a GPU with NVIDIA's format, with none, and with AMD's."""
    from sparse_attn.triton_kernels import runtime

    gpu = runtime.GPUS[request.param]
    if triton_device.type == "cuda":
        if request.param == "gfx942":
            pytest.skip("only the interpreter can stand in for another maker's GPU")
        gpu = gpu if request.param == "sm_86" else runtime.present_gpu(0)
        monkeypatch.setattr(runtime, "present_gpu", lambda _: gpu)
    monkeypatch.setattr(runtime, "absent_gpu", gpu._replace(sms=4))
