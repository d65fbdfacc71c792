"""Distilling a gate from a frozen model. Internal: ``sparse-attn distill`` is the interface."""
