"""gen-kernels tune, and the tables that it writes."""
