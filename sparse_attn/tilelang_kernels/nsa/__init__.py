"""The backward pass of Native Sparse Attention's branches on Hopper."""
