"""A small Llama-like language model on Native Sparse Attention, as a transformers model."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutput

from sparse_attn import KVCache, NativeSparseAttention, NSAConfig, SparseGQA, SparseGQAConfig

MLP_EXPANSION = 3


class SmallConfig(PreTrainedConfig):
    """``attention`` has the fields of an ``NSAConfig``, or with ``dense`` those of a ``SparseGQAConfig``."""

    model_type = "sparse_attn_nsa"

    def __init__(
        self,
        vocab_size: int = 4096,
        num_hidden_layers: int = 4,
        attention: dict[str, Any] | None = None,
        dense: bool = False,
        **options: Any,
    ) -> None:
        self.vocab_size, self.num_hidden_layers = vocab_size, num_hidden_layers
        self.attention, self.dense = attention or {}, dense
        super().__init__(**options)

    def attention_config(self) -> SparseGQAConfig:
        return (SparseGQAConfig if self.dense else NSAConfig)(**self.attention)


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: SparseGQAConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, eps=1e-6), nn.RMSNorm(hidden, eps=1e-6)
        self.attention = NativeSparseAttention(config) if isinstance(config, NSAConfig) else SparseGQA(config)
        self.gate_up_proj = nn.Linear(hidden, 2 * MLP_EXPANSION * hidden, bias=False)
        self.down_proj = nn.Linear(MLP_EXPANSION * hidden, hidden, bias=False)

    def forward(self, x: Tensor, **call: Any) -> Tensor:
        x = x + self.attention(self.attention_norm(x), **call)
        gate, up = self.gate_up_proj(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down_proj(nn.functional.silu(gate) * up)


class SmallModel(PreTrainedModel):
    config_class = SmallConfig
    supports_gradient_checkpointing = True

    def __init__(self, config: SmallConfig) -> None:
        super().__init__(config)
        attention = config.attention_config()
        self.embed_tokens = nn.Embedding(config.vocab_size, attention.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(attention) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(attention.hidden_size, eps=1e-6)
        self.lm_head = nn.Linear(attention.hidden_size, config.vocab_size, bias=False)
        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Activations start at unit size, from which a narrow model learns faster than from Llama's 0.02."""
        if isinstance(module, nn.Embedding):
            initialization.normal_(module.weight)
        elif isinstance(module, nn.Linear):
            initialization.normal_(module.weight, std=0.5 * module.in_features**-0.5)
            if module.bias is not None:
                initialization.zeros_(module.bias)
        else:
            super()._init_weights(module)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        caches: list[KVCache] | None = None,
    ) -> CausalLMOutput:
        """With ``caches``, one for each layer, the tokens continue those of earlier calls."""
        x = self.embed_tokens(input_ids)
        for number, layer in enumerate(self.layers):
            x = layer(x, cache=caches and caches[number], mask=attention_mask, position_ids=position_ids)
        logits = self.lm_head(self.norm(x))
        if labels is None:
            return CausalLMOutput(logits=logits)
        loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)  # type: ignore[arg-type]
