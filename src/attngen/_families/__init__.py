"""A folder for each family: its functions, its reference, and its cases for `gen-kernels verify`."""
