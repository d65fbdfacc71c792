"""Distilling a gate or indexers from a frozen model. Internal: the commands are the interface."""
