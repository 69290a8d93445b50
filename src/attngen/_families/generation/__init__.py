"""From logits to tokens: sampling, the decoder and beam search."""
