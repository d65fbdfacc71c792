"""Compiling kernels, preparing their launches, and listing them to build ahead."""
