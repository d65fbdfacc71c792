"""TileLang kernels, in folders by what they compute, and the launchers that choose among them."""
