"""Large mixtures, as three tiled products over samples, Gaussians and dimensions."""
