"""What the drop-ins for linear attention share."""
