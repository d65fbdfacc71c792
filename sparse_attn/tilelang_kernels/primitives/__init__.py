"""Instructions and small steps that many kernels use."""
