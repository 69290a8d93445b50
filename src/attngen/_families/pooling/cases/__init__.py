"""The cases that check the pooling kernel."""
