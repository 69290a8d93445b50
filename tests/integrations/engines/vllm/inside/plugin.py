"""The entry point of the tests' platform."""


def platform():
    return f"{__package__}.cpu_platform.CudaLikeCpu"
