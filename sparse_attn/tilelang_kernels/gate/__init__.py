"""A gate's codes, and the scores and ranks of blocks."""
