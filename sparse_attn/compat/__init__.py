"""Other libraries' signatures over our ops: ``sglang``, ``flash_mla`` and ``deep_gemm``."""
