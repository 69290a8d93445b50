"""Writing and moving what a server keeps: the KV cache, and batch buffers."""
