"""Refusals that the layer, its pool and its batch share."""


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an int of at least {least}, got {value!r}")


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def refuse_given(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} {reason}")


def refuse_fields(reason: str, holder: object, *names: str) -> None:
    refuse_given(reason, **{name: getattr(holder, name) for name in names})
