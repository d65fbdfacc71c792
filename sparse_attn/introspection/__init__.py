"""Finding out what a user's module computes, before a kernel or a matrix stands in for it."""
