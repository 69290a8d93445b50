"""Linear attention, and the convolution and norm around it."""
