"""Exact top-k, alone and fused with the index scores."""
