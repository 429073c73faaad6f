"""Training scenes: synthetic or augmented real images of one lesion, with its reference mask."""
