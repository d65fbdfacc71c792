"""TileLang kernels, one a file, and the launchers that choose among them."""
