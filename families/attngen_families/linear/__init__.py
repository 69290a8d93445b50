"""Linear attention: layers that keep a state of fixed size, and the convolution and norm around them."""
