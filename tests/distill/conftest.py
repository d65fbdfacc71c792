import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sparse_attn.distill import run
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.evals.text import standard_library_text
from sparse_attn.hf import load_tokenizer

SMALL = {
    "vocab_size": 4096,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
}
MLA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 2,
}
FAMILIES = {
    "llama": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 3},
    "deepseek_v3": MLA,
    "deepseek_v32": MLA | {"index_n_heads": 16, "index_topk": 64, "initializer_range": 0.6},
}


@pytest.fixture(autouse=True, scope="module")
def _calibrate_briefly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "DEFAULT_SAMPLES", 1)
        yield


@pytest.fixture(params=list(FAMILIES))
def family(request):
    return request.param


@pytest.fixture(scope="session")
def make_model():
    """Seeded stock models, with weights large enough for attention to be uneven."""

    def make(family="llama", **fields):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SMALL | FAMILIES[family] | fields)
        return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)

    return make


def with_tokenizer(model, folder):
    model.save_pretrained(folder)
    for file in EXAMPLE_MODEL.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="session")
def llama_folder(make_model, tmp_path_factory):
    return with_tokenizer(make_model(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def mla_folder(make_model, tmp_path_factory):
    """Narrow, and so only for a CPU."""
    narrow = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "index_head_dim": 32, "index_n_heads": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return with_tokenizer(make_model("deepseek_v3", **narrow, **heads), tmp_path_factory.mktemp("mla"))


@pytest.fixture(scope="session")
def text_file(text, tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "text.txt"
    file.write_text(text, encoding="utf-8")
    return file


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer(EXAMPLE_MODEL)


@pytest.fixture(scope="session")
def text():
    return standard_library_text(30_000)
