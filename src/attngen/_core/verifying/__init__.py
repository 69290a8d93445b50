"""What the families' cases are written with."""
