"""Multi-head latent attention, and its cache."""
