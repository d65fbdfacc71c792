"""Quantising and storing what a layer caches."""
