"""Selectors: what decides which keys a query reads. A layer has one, and never asks of which kind."""

from sparse_attn.selectors.base import Blocks, Dense, Inputs, Selector, SlidingWindow, Strata, Tokens
from sparse_attn.selectors.gate import GateSelector
from sparse_attn.selectors.indexer import GatedIndexerSelector, IndexerSelector
from sparse_attn.selectors.shared import SharedIndices, Sharing

__all__ = [
    "Blocks",
    "Dense",
    "GateSelector",
    "GatedIndexerSelector",
    "IndexerSelector",
    "Inputs",
    "Selector",
    "SharedIndices",
    "Sharing",
    "SlidingWindow",
    "Strata",
    "Tokens",
]
