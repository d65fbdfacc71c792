"""The dimensions of Native Sparse Attention."""

from dataclasses import dataclass

from sparse_attn.config import SparseGQAConfig, check_count
from sparse_attn.ops.checks import check_block_size
from sparse_attn.reference.nsa import FORCED_BLOCKS

STRIDES = (4, 8, 16, 32, 64)  # a page must hold a whole number of compressed rows
POOLINGS = ("mlp", "mean")


@dataclass(frozen=True, kw_only=True)
class NSAConfig(SparseGQAConfig):
    """The dimensions of a ``NativeSparseAttention``. The branches default to the paper's.

    Args:
        hidden_size: The width of the layer's input and output.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of KV heads, which must divide it.
        head_dim: The width of a head.
        attention_bias: Whether the projections of queries, keys and values have a bias.
        rope_parameters: As for ``SparseGQAConfig``.
        pooling: How tokens become a compressed row: ``"mlp"`` or ``"mean"``.
        compress_size: The tokens in a compressed row: a multiple of the stride, up to ``block_size``.
        compress_stride: The tokens from one row to the next: 4, 8, 16, 32 or 64.
        block_size: The tokens in a selected block: 16, 32, 64 or 128.
        block_count: The blocks that a query selects, among them always the first, its own and the previous.
        window_size: The latest tokens that the window branch reads. With None there is no such branch.
        shared_kv: Whether all branches read the same keys and values, and not each its own.
    """

    pooling: str = "mlp"
    compress_size: int = 32
    compress_stride: int = 16
    block_size: int = 64
    block_count: int = 16
    window_size: int | None = 512
    shared_kv: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_block_size(self.block_size)
        check_count("block_count", self.block_count, FORCED_BLOCKS)
        if self.pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {POOLINGS}, got {self.pooling!r}")
        if self.compress_stride not in STRIDES:
            raise ValueError(f"compress_stride must be one of {STRIDES}, got {self.compress_stride}")
        if self.compress_size % self.compress_stride or self.compress_size > self.block_size:
            raise ValueError(
                f"compress_size must be a multiple of compress_stride ({self.compress_stride}) and at most "
                f"block_size ({self.block_size}), got {self.compress_size}"
            )

    @classmethod
    def from_fla(
        cls,
        *,
        hidden_size: int = 2048,
        num_heads: int = 64,
        num_kv_heads: int | None = 4,
        head_dim: int = 64,
        qkv_bias: bool = False,
        block_size: int = 64,
        block_counts: int = 16,
        window_size: int = 512,
        rope_theta: float = 10000.0,
    ) -> "NSAConfig":
        """Describe flash-linear-attention's layer, whose state dict then loads. The defaults are its own.

        Args:
            hidden_size: The width of the layer's input and output.
            num_heads: The number of query heads.
            num_kv_heads: The number of KV heads, or None for as many.
            head_dim: The width of a head.
            qkv_bias: Whether the projections of queries, keys and values have a bias.
            block_size: The tokens in a compressed row and in a selected block: 16, 32 or 64.
            block_counts: The blocks that a query selects.
            window_size: The tokens in the window, or 0 for none.
            rope_theta: RoPE's base.

        Returns:
            A config with shared keys and values, and the means of whole blocks as compressed rows.
        """
        return cls(
            hidden_size=hidden_size,
            num_attention_heads=num_heads,
            num_key_value_heads=num_heads if num_kv_heads is None else num_kv_heads,
            head_dim=head_dim,
            attention_bias=qkv_bias,
            rope_parameters={"rope_type": "default", "rope_theta": rope_theta},
            pooling="mean",
            compress_size=block_size,
            compress_stride=block_size,
            block_size=block_size,
            block_count=block_counts,
            window_size=window_size or None,
            shared_kv=True,
        )
