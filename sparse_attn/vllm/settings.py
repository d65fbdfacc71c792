"""What to serve: ``sparsify``'s decisions for a model, made without its weights."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.utils import CONFIG_NAME, cached_file

from sparse_attn import sparsify
from sparse_attn.gates import BlockRange, FixedBudget, GateLayer
from sparse_attn.gates.selection import rules_of
from sparse_attn.hf.families import find_decoder, layer_config, target_of
from sparse_attn.hf.forward import build_kernels
from sparse_attn.hf.identity import check_related
from sparse_attn.hf.loading import load_outline
from sparse_attn.hf.source import loading
from sparse_attn.parallel.heads import shard_selector
from sparse_attn.parallel.ranks import Ranks
from sparse_attn.selectors import Dense, GateSelector, Selector

KEY = "sparse_attn"  # in vLLM's --additional-config
OPTIONS = ("gate", "budget", "tolerance", "candidates")


class ServedModel:
    """A model's gate and selection, from the options and from what was saved with it.

    Args:
        name: The model's folder or hub id.
        options: Some of ``OPTIONS``, as for ``sparsify``.
        revision: Of a model on the hub.
        kv_cache: ``"auto"`` or ``"fp8"``.
    """

    def __init__(
        self, name: str, options: Mapping[str, Any], *, revision: str | None = None, kv_cache: str = "auto"
    ) -> None:
        if not isinstance(options, Mapping) or not set(options) <= set(OPTIONS):
            raise ValueError(f"the {KEY} options must be some of {', '.join(OPTIONS)}, got {options!r}")
        with torch.device("cpu"):  # vLLM makes its layers under another default
            with loading("config", name):
                self._folder = Path(str(cached_file(name, CONFIG_NAME, revision=revision))).parent
                outline = load_outline(self._folder)
            outline.config.name_or_path, outline.config._commit_hash = name, revision  # for a saved gate
            self._decoder = find_decoder(outline)
            self.architectures = outline.config.architectures
            self.target = target_of(self._decoder)
            if self.target == "mla":
                raise ValueError(
                    f"a served model must have GQA or an indexer, got {name}, a {outline.config.model_type} "
                    "with dense MLA; `sparse-attn convert --export` gives it indexers"
                )
            self.config: Any = layer_config(self._decoder)
            sparsify(outline, **options, kv_cache=kv_cache if self.target == "gqa" else "auto")
        settings = self._decoder.sparsified.settings
        self.gate = settings.gate
        self.selection = settings.candidates if self.target == "indexer" else settings.budget
        if self.target == "indexer":
            _check_indexer(settings, self.config)
        if self.gate is not None:
            _check_causal(self.selection)

    def __str__(self) -> str:
        return "no gate" if self.gate is None else f"{type(self.gate).__name__}, keeping {self.selection}"

    def selector(self, number: int, rank: int = 0, ranks: int = 1) -> Selector:
        """Return layer ``number``'s gate for one of ``ranks`` shares of the heads, or dense attention."""
        if self.gate is None or (layer := self.gate.layer(number)) is None:
            return Dense()
        if ranks == 1:
            return GateSelector(layer, self.selection)
        whole = GateSelector(_with_groups(layer, max(ranks, layer.spec.groups)), self.selection)
        return shard_selector(whole, Ranks(None, rank, ranks))

    def any_selector(self, ranks: int = 1) -> Selector:
        """Return a selector that caches as much as any layer's."""
        numbers = [] if self.gate is None else list(self.gate.layers)
        return self.selector(int(numbers[0]), 0, ranks) if numbers else Dense()

    def check_weights(self) -> None:
        """Refuse the gate of an unrelated model, by those of the checkpoint's files that are here by now."""
        if self.gate is None or (provenance := self.gate.provenance) is None:
            return
        outline = load_outline(self._folder)
        decoder, sampled = find_decoder(outline), provenance.fingerprint
        names = {*sampled["weights"], *sampled["indexers"]}
        wanted = {module for name, module in decoder.named_modules() if name in names}
        modules = {f"{name}.weight": module for name, module in outline.named_modules() if module in wanted}
        for file in self._folder.glob("*.safetensors"):
            with safe_open(file, "pt") as stored:
                for key in modules.keys() & stored.keys():
                    modules[key].weight = nn.Parameter(stored.get_tensor(key), requires_grad=False)
        check_related(provenance, decoder, "a gate")

    def build_kernels(self, dtype: torch.dtype, device: torch.device) -> None:
        """Build what the model can launch, once, so that no request waits for a compiler."""
        build_kernels(self._decoder.to(dtype), device)


def _check_indexer(settings: Any, config: Any) -> None:
    budget = config.index_topk
    if settings.gate is None:
        raise ValueError(
            "a model with an indexer needs a gate, got none; make one with `sparse-attn distill`, "
            "or run `vllm serve` without"
        )
    if (settings.budget, settings.reuse) != (budget, 1):
        raise ValueError(
            f"vLLM runs every indexer with the config's index_topk of {budget}, got budget={settings.budget} "
            f"and reuse={settings.reuse}; set candidates instead"
        )


def _check_causal(selection: Any) -> None:
    for rule in rules_of(selection):
        if (isinstance(rule, FixedBudget) and rule.shared) or (
            isinstance(rule, BlockRange) and rule.tile_union
        ):
            raise ValueError(
                f"a token's result must not depend on later tokens, as requests share cached prefixes, got "
                f"{rule}; pass a budget or a tolerance"
            )


def _with_groups(layer: GateLayer, groups: int) -> GateLayer:
    """With more ranks than KV heads, vLLM gives several ranks a copy of one. Each then is a group."""
    own, layer = layer.spec.groups, copy.deepcopy(layer)
    layer.spec = replace(layer.spec, groups=groups)
    for weight in layer.parameters():  # each has the heads or the groups first
        if len(weight) == own:
            weight.data = weight.repeat_interleave(groups // own, dim=0)
    return layer
