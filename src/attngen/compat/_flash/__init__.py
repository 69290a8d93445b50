"""What the drop-ins for FlashAttention and FlashMLA share."""
