"""Runs the linear layers of Transformers' hybrid models on attngen."""
