"""vLLM's DeepSeek-V3.2 and GLM, with a gate in front of each indexer.

vLLM lets a layer skip its indexer and attend to the tokens that another has listed. A gated layer does,
and ``IndexerStep`` lists them, with the skipped indexer's weights and pages. Attention stays vLLM's.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.v1.kv_cache_interface import AttentionSpec

from sparse_attn.modules import Indexer
from sparse_attn.selectors import GatedIndexerSelector, GateSelector, IndexerSelector
from sparse_attn.vllm.backend import PagedBackend, reserve_working_memory, served_model
from sparse_attn.vllm.pages import bytes_per_head
from sparse_attn.vllm.settings import ServedModel
from sparse_attn.vllm.steps import IndexerStep


class GatedDeepseekV32ForCausalLM(DeepseekV32ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        served = served_model(vllm_config)
        _check(vllm_config, served)
        PagedBackend.config = vllm_config
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.modules():
            if isinstance(layer, DeepseekV32Attention) and layer.indexer is not None:
                gate = served.selector(extract_layer_index(layer.layer_name))
                if isinstance(gate, GateSelector):
                    GatedAttention.adopt(layer, served, gate)


class GatedAttention(DeepseekV32Attention):
    served: ServedModel
    gate: GateSelector
    step: Any = None

    @classmethod
    def adopt(cls, layer: Any, served: ServedModel, gate: GateSelector) -> None:
        """vLLM's model names the classes of its parts, so they change class once they are made."""
        layer.__class__ = cls
        layer.indexer.k_cache.__class__ = GatedIndexerCache
        layer.skip_topk = True
        layer.served, layer.gate = served, gate

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        if self.step is None:  # only now are the weights there
            self.served.build_kernels(hidden_states.dtype, hidden_states.device)
            self.step = IndexerStep(self._own_indexer(hidden_states.dtype), self.gate)
        self._input = [hidden_states]
        return super().forward(positions, hidden_states)

    def _sparse_indexer_and_attn(self, *arguments: Any) -> None:
        self._select_and_attend(self._input.pop(), *arguments)

    @eager_break_during_capture  # a piecewise graph replays this with the arguments that it captured
    def _select_and_attend(self, x: Tensor, positions: Tensor, q_latent: Tensor, *others: Any) -> None:
        self._select(x, q_latent, positions)
        super()._sparse_indexer_and_attn(positions, q_latent, *others)

    def _select(self, x: Tensor, q_latent: Tensor, positions: Tensor) -> None:
        batches, cache = get_forward_context().attn_metadata, self.indexer.k_cache
        if batches is None:
            reserve_working_memory(x.device)
            return
        rope = self.indexer_rope_emb.cos_sin_cache[positions]
        out = self.topk_indices_buffer[:, : self.indexer.topk_tokens]
        queries = None
        if shard := getattr(batches[self.layer_name], "shardq", None):  # the ranks divide the prompts' tokens
            decodes = shard.num_decode_tokens
            queries = np.concatenate([np.arange(decodes), decodes + shard.local_token_ids_cpu])
        self.step.run(x, q_latent, rope, batches[cache.prefix], cache.kv_cache, out=out, queries=queries)

    def _own_indexer(self, dtype: torch.dtype) -> Indexer:
        """Return our indexer around vLLM's projections, which may be quantised."""
        with torch.device("meta"):
            own = Indexer(self.served.config)
        for name in ("wq_b", "wk", "weights_proj"):
            setattr(own, name, getattr(self.indexer, name))
            getattr(own, name).return_bias = False
        norm = {name: weight.to(dtype) for name, weight in self.indexer.k_norm.state_dict().items()}
        own.k_norm.load_state_dict(norm, assign=True)
        return own


class GatedIndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type["GatedIndexerBackend"]:
        return GatedIndexerBackend


class GatedIndexerBackend(PagedBackend):
    @staticmethod
    def get_name() -> str:
        return "SPARSE_ATTN_INDEXER"

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        served: Any = served_model(cls.config)
        indexer = IndexerSelector(served.config.index_topk, served.config.index_head_dim)
        buffers = GatedIndexerSelector(indexer, served.any_selector()).cache_spec(torch.float32)
        return replace(spec, state_content_bytes=bytes_per_head(buffers, heads=1))


def _check(config: VllmConfig, served: ServedModel) -> None:
    parallel, speculative = config.parallel_config, config.speculative_config
    asked = {
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "expert, tensor and data parallelism together": parallel.use_sequence_parallel_moe,
        "another index_topk": config.model_config.hf_text_config.index_topk != served.config.index_topk,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "hisparse_config": config.attention_config.hisparse_config is not None,
        "enable_adaptive_verification": speculative is not None and speculative.enable_adaptive_verification,
    }
    if refused := [name for name, is_asked in asked.items() if is_asked]:
        raise ValueError(f"sparse_attn's gated indexer does not work with {', '.join(refused)}")
