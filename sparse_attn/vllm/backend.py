"""vLLM's attention backend for GQA models. Each class hands vLLM's arguments on."""

import functools
import json
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from sparse_attn.batch import PAGE_SIZE, Batch
from sparse_attn.modules import GQAAttention
from sparse_attn.ops.blocks import HEAD_WIDTHS
from sparse_attn.selectors import Dense, Selector, SlidingWindow
from sparse_attn.vllm.pages import bytes_per_head
from sparse_attn.vllm.planner import EnginePlanner
from sparse_attn.vllm.settings import KEY, ServedModel
from sparse_attn.vllm.steps import WORKING_BYTES, AttentionStep

logger = init_logger(f"vllm.{KEY}")  # vLLM prints only the loggers under its own


def served_model(config: VllmConfig) -> ServedModel:
    """Return what ``config`` asks for. A draft model's config gives its target's."""
    speculative = config.speculative_config
    model = config.model_config if speculative is None else speculative.target_model_config
    options = json.dumps(config.additional_config.get(KEY, {}))
    return _served_model(model.model, options, model.revision, _format_of(config.cache_config.cache_dtype))


def reserve_working_memory(device: torch.device) -> None:
    """vLLM measures the peak of a step without attention, and gives all other memory to the cache."""
    torch.empty(WORKING_BYTES, dtype=torch.uint8, device=device)


class BatchBuilder(AttentionMetadataBuilder[Batch]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device) -> None:
        super().__init__(spec, layer_names, config, device)
        served_model(config).check_weights()  # vLLM has downloaded them
        self.planner = EnginePlanner(config.scheduler_config.max_num_batched_tokens, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        return self.planner.plan(common_attn_metadata)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Batch:
        return self.planner.plan_for_graph(common_attn_metadata)


class PagedBackend(AttentionBackend):
    """What holds for every cache that ``split_pages`` lays out."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    config: ClassVar[VllmConfig]  # that of the model last made, as vLLM hands ``customize_spec`` none

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_SIZE]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """A page must be one run of bytes, and a layer's pages lie within the 64 GiB that kernels address."""
        return KVCacheLayout.LBHNC, KVCacheLayout.LBNHC

    @classmethod
    def supports_kv_connector(cls) -> bool:
        """Connectors may cut a page by head or token."""
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class SparseAttnBackend(PagedBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["SparseAttnImpl"]:
        return SparseAttnImpl

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_WIDTHS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Make room for codes. Layers without a gate get it too, as vLLM wants their pages alike."""
        config = cls.config
        selector = served_model(config).any_selector(config.parallel_config.tensor_parallel_size)
        buffers = GQAAttention(spec.num_kv_heads, spec.head_size, selector).cache_spec(
            "fp8" if spec.dtype.itemsize == 1 else "auto",
            dtype=config.model_config.dtype,
            device=config.device_config.device,
        )
        return replace(spec, state_content_bytes=bytes_per_head(buffers, spec.num_kv_heads))


class SparseAttnImpl(AttentionImpl[Batch]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        others |= {"alibi_slopes": alibi_slopes, "kv_sharing_target_layer_name": kv_sharing_target_layer_name}
        if unknown := [name for name, given in others.items() if given is not None]:
            raise ValueError(f"the model's attention asks for {', '.join(unknown)}, which sparse_attn lacks")
        config = PagedBackend.config = get_current_vllm_config()
        self.served = served_model(config)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.logits = {"scale": scale, "logit_cap": logits_soft_cap or 0.0, "sinks": sinks}
        self.window = sliding_window
        self.max_length = config.model_config.max_model_len
        self.step: AttentionStep | None = None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if self.step is None:  # only now does it learn which layer it is
            self.served.build_kernels(query.dtype, query.device)
            attention = GQAAttention(self.num_kv_heads, self.head_size, self._selector(layer))
            self.step = AttentionStep(attention, _format_of(self.kv_cache_dtype), **self.logits)
        if attn_metadata is None:
            reserve_working_memory(query.device)
            return output.zero_()
        self.step.run(query, key, value, attn_metadata, kv_cache, output)
        return output

    def _selector(self, layer: Any) -> Selector:
        if self.window is not None and self.window < self.max_length:
            return SlidingWindow(self.window)
        if layer.is_draft_layer:
            return Dense()
        ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        return self.served.selector(extract_layer_index(layer.layer_name), *ranks)


@functools.cache
def _served_model(name: str, options: str, revision: str | None, kv_cache: str) -> ServedModel:
    served = ServedModel(name, json.loads(options), revision=revision, kv_cache=kv_cache)
    logger.info("sparse_attn serves %s with %s", name, served)
    return served


def _format_of(cache_dtype: str) -> str:
    return "fp8" if cache_dtype.startswith("fp8") else "auto"
