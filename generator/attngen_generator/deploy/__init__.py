"""Works on a built library: explains, verifies and packs it."""
