"""The linear layers of hybrid models: Gated DeltaNet, Kimi Delta Attention and Mamba-2."""
