"""How vLLM finds the plugin, and the arguments that ``sparse-attn serve`` gives it."""

from importlib.util import find_spec

import pytest
import torch
from transformers import LlamaConfig

from sparse_attn.vllm import BACKEND, GATED_MODEL
from sparse_attn.vllm.server import parse
from tests.vllm.servers import ENVIRONMENT, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]


@pytest.fixture(scope="module", autouse=True)
def _on_a_cpu():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def llama(tmp_path):
    LlamaConfig(num_hidden_layers=2, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    return str(tmp_path)


def backend_for(name, **layer):
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    load_general_plugins()
    plain = {"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None}
    config = AttentionSelectorConfig(**plain | layer)
    return current_platform.get_attn_backend_cls(name and AttentionBackendEnum[name], config)


def test_the_entry_point_offers_the_backend_and_it_is_off_unless_asked_for():
    assert backend_for("CUSTOM") == BACKEND
    assert backend_for(None).startswith("vllm.")


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"block_size": 16}, "block_size"),
        ({"head_size": 72}, "head_size"),
        ({"use_mla": True}, "MLA"),
        ({"use_dcp": True}, "DCP"),
        ({"use_kv_connector": True}, "KV connector"),
        ({"use_non_causal": True}, "non-causal"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(layer, named):
    with pytest.raises(ValueError, match=named):
        backend_for("CUSTOM", **layer)


def test_the_commands_flags_join_vllms_own(llama):
    theirs = '{"other": 1, "sparse_attn": {"gate": "mean", "budget": 256}}'
    arguments = parse(llama, {"budget": 512}, ["--host", "::1", "--additional-config", theirs])
    assert arguments.additional_config == {"other": 1, "sparse_attn": {"gate": "mean", "budget": 512}}
    assert (arguments.host, arguments.attention_backend.name) == ("::1", "CUSTOM")
    with pytest.raises(ValueError, match="--attention-backend would replace"):
        parse(llama, {}, ["--attention-backend", "FLASH_ATTN"])


def test_a_model_with_an_indexer_keeps_vllms_attention():
    arguments = parse(str(ROOT / "examples/tiny-dsa"), {"gate": str(ROOT / "examples/gates/tiny-dsa")}, [])
    assert arguments.model_class_overrides == {"DeepseekV32ForCausalLM": GATED_MODEL}
    assert arguments.attention_backend is None
