"""The exceptions of attngen's own."""


class NoKernelError(RuntimeError):
    """No built kernel serves the call. The message shows the spec entry to add, or how to get a library."""

    __module__ = "attngen"
