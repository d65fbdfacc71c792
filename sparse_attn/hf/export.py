"""Saving a model to which ``sparsify`` has added indexers."""

import json
import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from inspect import BoundArguments
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from transformers import DeepseekV3ForCausalLM, DeepseekV3Model, DeepseekV32Config
from transformers.utils import CONFIG_NAME

from sparse_attn.gates.files import check_replaceable
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.indexers import INDEXER, INDEXER_FILE, check_converted, gather_indexers
from sparse_attn.hf.saved import GATE_PATH, add_record, check_folder
from sparse_attn.outputs import staging

# Glob patterns of what saving a model and its tokenizer may write.
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
MODEL_FILES = (
    *WEIGHT_FILES,
    "config.json",
    "generation_config.json",
    INDEXER_FILE,
    GATE_PATH,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)

# Releases name layer_types differently, and each derives it when it is missing. auto_map names V3's code.
_NOT_CARRIED = ("model_type", "auto_map", "rope_interleave", "layer_types", "mlp_layer_types")
_WITH_ROPE = ("q_b_proj.weight", "kv_a_proj_with_mqa.weight", "kv_a_proj_with_mqa.bias")


def export_v32(model: Any, folder: str | os.PathLike[str]) -> None:
    """Save a ``deepseek_v3`` model with added indexers as a ``deepseek_v32`` checkpoint, whole or not at all.

    Args:
        model: The model, after ``sparsify(model, indexer=...)``.
        folder: Where to. An earlier ``deepseek_v32`` checkpoint is replaced, and any other model is refused.

    Raises:
        ValueError: With the reason, if the model has no such checkpoint.
    """
    check_converted(find_decoder(model))
    check_exportable(model)
    folder = Path(folder)
    check_folder(folder)
    if any(any(folder.glob(name)) for name in (CONFIG_NAME, *WEIGHT_FILES)) and not _holds_v32(folder):
        raise ValueError(
            f"{folder} must hold no model, or an earlier deepseek_v32 export, got another; "
            "choose another folder"
        )
    state = model.state_dict()
    if not model.config.rope_interleave:
        for name in [name for name in state if name.endswith(_WITH_ROPE)]:
            state[name] = _interleaved(state[name], model.config, per_head="q_b_proj" in name)
    writes = is_first_process()
    with staging(folder, supersedes=WEIGHT_FILES) if writes else nullcontext(folder) as target:
        type(model).save_pretrained(model, target, state_dict=state)
        if writes:
            _relabel(model, target)


def check_exportable(model: Any) -> None:
    if obstacle := _obstacle(model):
        raise ValueError(
            f"the model cannot be exported as deepseek_v32, because {obstacle}; keep its indexers in "
            f"{INDEXER_FILE}, and load them with sparsify(model, indexer=...)"
        )


def save_converted(model: Any, stock: Callable[..., None], call: BoundArguments, writes: bool) -> None:
    """``save_pretrained``: as ``deepseek_v32`` if the weights suit it as they are, else with an indexer file.

    Either way the checkpoint holds the model's whole state dict, from which a trainer can resume.

    Args:
        model: One with added indexers.
        stock: Its own ``save_pretrained``.
        call: The arguments of that.
        writes: Whether this process is the one that writes.
    """
    given = call.arguments
    folder = Path(given["save_directory"])
    obstacle = _obstacle(model)
    if not obstacle and not model.config.rope_interleave:
        obstacle = "rope_interleave is false, and only sparse_attn.hf.export_v32 reorders weights"
    state = given.get("state_dict")
    if obstacle and (writes or state != {}):  # FSDP hands the other processes an empty state
        check_replaceable(folder / INDEXER_FILE, str(INDEXER), INDEXER.matches)
        indexers = gather_indexers(model, state)

    staged = writes and not given.get("distributed_checkpoint")  # of which every rank writes a part
    with staging(folder, supersedes=WEIGHT_FILES) if staged else nullcontext(folder) as target:
        given["save_directory"] = target
        stock(*call.args, **call.kwargs)
        if writes and obstacle:
            add_record(model, target, indexers=indexers)
        elif writes:
            _relabel(model, target)
    if writes and obstacle:
        warnings.warn(
            f"the model is not saved as deepseek_v32, because {obstacle}; after loading it, "
            f"sparsify(model) gets its indexers back from {INDEXER_FILE}",
            stacklevel=4,
        )


def is_first_process() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def _obstacle(model: Any) -> str | None:
    if not isinstance(model, DeepseekV3ForCausalLM | DeepseekV3Model):
        return f"only DeepseekV3ForCausalLM and DeepseekV3Model have a twin there, not {type(model).__name__}"
    if model.config.q_lora_rank is None:
        return "q_lora_rank is None, and an indexer there reads the query latent"
    if getattr(model.config, "quantization_config", None):
        return "it has a quantization_config, which its indexers do not follow"
    if any(hasattr(module, "base_layer") for module in model.modules()):
        return "it has adapters that are not merged"
    try:
        _v32_config(model)
    except Exception as error:  # the checks of a config raise types of their own
        return f"its config does not suit that type ({error})"
    return None


def _v32_config(model: Any) -> dict[str, Any]:
    values = {name: value for name, value in model.config.to_dict().items() if name not in _NOT_CARRIED}
    values["norm_topk_prob"] = bool(values["norm_topk_prob"])
    values["architectures"] = [
        "DeepseekV32ForCausalLM" if isinstance(model, DeepseekV3ForCausalLM) else "DeepseekV32Model"
    ]
    values = json.loads(DeepseekV32Config(**values).to_json_string())
    del values["layer_types"]
    return values


def _relabel(model: Any, folder: Path) -> None:
    (folder / CONFIG_NAME).write_text(json.dumps(_v32_config(model), indent=2) + "\n", encoding="utf-8")
    add_record(model, folder)


def _interleaved(weight: Tensor, config: Any, per_head: bool) -> Tensor:
    """Reorder the RoPE channels that end ``weight``, or each of its heads, from (i, i + half) pairs."""
    heads = weight.unflatten(0, (config.num_attention_heads if per_head else 1, -1))
    plain, rope = heads.split([heads.shape[1] - config.qk_rope_head_dim, config.qk_rope_head_dim], 1)
    return torch.cat([plain, rearrange(rope, "h (two pair) ... -> h (pair two) ...", two=2)], 1).flatten(0, 1)


def _holds_v32(folder: Path) -> bool:
    try:
        return json.loads((folder / CONFIG_NAME).read_bytes())["model_type"] == "deepseek_v32"
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return False
