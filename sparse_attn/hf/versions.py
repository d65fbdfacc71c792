"""Where transformers' releases differ. Each fact is read from the library, not from its version number."""

import inspect

from transformers import DeepseekV32Model, masking_utils

CACHE_KEYWORDS = ("cache", "past_key_values")
CACHE_KEYWORD = next(
    name for name in CACHE_KEYWORDS if name in inspect.signature(DeepseekV32Model.forward).parameters
)

# Stock sparse attention takes a running count of real tokens in later releases, a 4-D mask in earlier ones.
COUNTS_AS_MASK = hasattr(masking_utils, "create_compression_mask")
