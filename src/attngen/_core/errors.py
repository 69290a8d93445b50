"""The exceptions of attngen's own."""


class NoKernelError(RuntimeError):
    """No built kernel serves the call. The message shows the spec entry to add, or how to get a library."""

    __module__ = "attngen"


class BadValueError(ValueError):
    """A kernel met a length, page, index or scale that it could not use.

    Attributes:
        operation: The library's operation that ran the kernel, such as "attention".
        argument: The tensor that held the value.
        request: The request's place in its batch, or None for a value that all share.
        value: The value.
        others: The further reports that were taken along with this one.
    """

    __module__ = "attngen"

    def __init__(
        self, message: str, operation: str, argument: str, request: int | None, value: int | float
    ) -> None:
        super().__init__(message, operation, argument, request, value)
        self.operation, self.argument, self.request, self.value = operation, argument, request, value
        self.others: list[BadValueError] = []

    def __str__(self) -> str:
        return f"{self.args[0]} (and {len(self.others)} more)" if self.others else str(self.args[0])


class Reported(Exception):
    """How the binding fails when kernels have reported bad values. Its text has a line for each."""

    def errors(self) -> list[BadValueError]:
        errors = []
        for line in self.args[0].splitlines():
            operation, argument, request, typed_value, message = line.split("\t")
            kind, text = typed_value.split()
            value = float(text) if kind == "float" else int(text)
            errors.append(
                BadValueError(message, operation, argument, None if request == "-1" else int(request), value)
            )
        return errors
