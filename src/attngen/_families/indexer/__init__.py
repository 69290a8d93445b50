"""The sparse-attention indexer: its cache, logits and top-k, and the gapped matrix product."""
