"""What the back ends of serving engines share. It imports no engine."""
