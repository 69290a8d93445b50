"""The kinds of an operation's parameters, and the rules between them."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from attngen_families.dtypes import INT32, Dtypes, either
from attngen_families.shapes import ByGiven

if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:

    class Tensor:
        """Stands for torch's, which the generator does without."""


ELEMENT = 1  # for `aligned`: to no more than the dtype's own size


@dataclass(frozen=True, kw_only=True)
class Kind:
    label: str | ByGiven = ""  # its name in messages, if users know it by another
    c_name: str = ""  # its name in the C struct, if that differs
    only_in: str = ""  # "python" or "binding", for one that gets no further


@dataclass(frozen=True)
class In(Kind):
    """A tensor that is read, or a list of them. Without a shape or dtypes, that check is written by hand."""

    shape: str | tuple[str, ...] = ()  # see shapes.py; with several, any will do
    dtypes: Dtypes = ()
    doc: str = ""
    _: KW_ONLY
    aligned: int = 0  # a limit of the kernels: a last stride of 1, and rows that start at multiples of this

    @property
    def shapes(self) -> tuple[str, ...]:
        return (self.shape,) if isinstance(self.shape, str) else self.shape


@dataclass(frozen=True, kw_only=True)
class Out(In):
    """A tensor that is written, and so overlaps neither itself nor another."""

    unless: str = ""  # an argument that, if given, is written in its place
    may_be: tuple[str, ...] = ()  # arguments of which it may be the very same view
    may_overlap: tuple[str, ...] = ()  # arguments for which that check is written by hand


def indices(shape: str | tuple[str, ...], doc: str = "", *, label: str = "") -> In:
    """Lengths, offsets, pages and the like."""
    return In(shape, INT32, doc, aligned=ELEMENT, label=label)


@dataclass(frozen=True)
class Scalar(Kind):
    doc: str = ""


@dataclass(frozen=True, kw_only=True)
class Flag(Scalar):
    c_type: str = "int32_t"


@dataclass(frozen=True, kw_only=True)
class Number(Scalar):
    """None reaches C as 0. A bound also refuses NaN and infinity."""

    least: float | None = None
    most: float | None = None  # needs `least`

    @property
    def demand(self) -> str:
        if self.most is not None:
            return f"from {self.least} to {self.most}"
        return "" if self.least is None else f"{'finite and ' * isinstance(self, Real)}at least {self.least}"


@dataclass(frozen=True, kw_only=True)
class Int(Number):
    c_type: str = "int32_t"
    length: int = 0  # of a C array, which Python fills from a list of 32-bit words
    tells_none: bool = False  # C has a flag has_NAME before it, since 0 is a value of its own


@dataclass(frozen=True, kw_only=True)
class Real(Number):
    c_type: str = "float"
    zero_is_default: bool = False  # in C, so Python refuses 0


@dataclass(frozen=True, kw_only=True)
class Text(Scalar):
    c_type: str = "const char*"


@dataclass(frozen=True, kw_only=True)
class Count(Scalar):
    """In C alone: the length of lists."""

    of: tuple[str, ...]
    c_type: str = "int32_t"


@dataclass(frozen=True, kw_only=True)
class Nested(Scalar):
    """A struct within another. Python names its fields directly, after `prefix`."""

    prefix: str = ""
    read_only: bool = False
    by_hand: bool = False  # the library's checks of it are


@dataclass(frozen=True)
class Rule:
    """A tensor counts as given unless it is None, and anything else unless it is zero too."""

    name: str
    others: tuple[str, ...]
    needs: bool  # one of the others; else it excludes each
    what: str = ""

    def message(self, label: str, others: list[str]) -> str:
        if self.needs:
            return f"{label} needs {self.what or either(others)}"
        return f"{label} and {others[0]} exclude each other{self.what and f': {self.what}'}"


def needs(names: str, *one_of: str, what: str = "") -> tuple[Rule, ...]:
    """Each of `names`, which spaces divide, needs one of the others. `what` says that in better words."""
    return tuple(Rule(name, one_of, needs=True, what=what) for name in names.split())


def excludes(names: str, *others: str, why: str = "") -> tuple[Rule, ...]:
    return tuple(Rule(name, (other,), needs=False, what=why) for name in names.split() for other in others)
