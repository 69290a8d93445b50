"""Batch invariance in an engine that cuts prompts where its load and its cache have them end."""

# A token's bits must then not depend on which kernel it gets. With this back end, all get prefill's.
INVARIANT = {"batch_invariant": True, "backend": "hopper"}
