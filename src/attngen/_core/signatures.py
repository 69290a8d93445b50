"""Lets a public function list its options once, and pass on only those that a caller gives."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def implemented_by(
    implementation: Callable[..., Any],
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """The decorated function is only a signature and a docstring, and its calls go to `implementation`.

    That names the arguments which it works on itself, with the same defaults, and takes the rest as
    `**options`. Those must be off by default, since one that is not given does not reach it.
    """

    def decorate(public: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        code = public.__code__
        names = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

        def call(*args: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
            for name in options:
                if name not in names:
                    refuse_keyword(public.__name__, name)
            result: _Result = implementation(*args, **options)
            return result

        # torch.compile keeps its graphs, and counts them, by code object.
        call.__code__ = call.__code__.replace(co_name=public.__name__)
        implementation.__qualname__ = public.__name__  # for Python's own messages
        vars(call)["implementation"] = implementation
        return functools.wraps(public)(call)

    return decorate


def refuse_keyword(function: str, name: str) -> NoReturn:
    raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
