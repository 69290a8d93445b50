"""Reads a YAML file into text, lists and mappings that remember where they were written.

Every scalar stays text. YAML would read `no` as a boolean, `090` as text and `9.0` as a float; here the axis
that a value belongs to decides what it means.
"""

import codecs
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from attngen_families.axes import normalized
from attngen_families.errors import UserError, quote, suggest

# These hold with aliases expanded.
MAX_BYTES = 256 * 1024
MAX_NODES = 50_000
MAX_DEPTH = 20

_NO_CHARACTER = re.compile("[\0\ud800-\udfff]")  # which only an escape in quotes can spell

# By what the parser's complaint holds.
_HINTS = {
    r"'\t'": "Indent with spaces.",
    "'`'": "Remove Markdown's ``` lines.",
    "": "Check indents, colons and brackets.",
}


class Located:
    where: str  # file:line


class Text(str, Located):
    pass


class Items(list[Any], Located):
    pass


class Fields(dict[Text, Any], Located):
    def key(self, name: str) -> Text:
        return next(key for key in self if key == name)


_Node = TypeVar("_Node", bound=Located)


def _located(node: _Node, where: str) -> _Node:
    node.where = where
    return node


def fault(node: Located, message: str) -> UserError:
    return UserError(f"{node.where}: {message}")


@contextmanager
def blaming(node: Located) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise fault(node, str(error)) from None


def as_list(node: Any) -> list[Any]:
    """A single item may stand for a list of one."""
    return node if isinstance(node, list) else [node]


def read(path: Path, schema: Mapping[str, Any]) -> Any:
    """The file's content, once it is known to have the schema's shape."""
    import jsonschema  # slow to import, and not every command reads a spec

    document = _parse(path, _read_text(path))
    _check_version(document)
    errors = jsonschema.Draft202012Validator(schema).iter_errors(document)
    # A misspelt key also makes the right one go missing, and is the better thing to report.
    first = min(errors, key=lambda error: error.validator != "additionalProperties", default=None)
    if first:
        raise _explain(first)
    return document


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: is larger than {MAX_BYTES // 1024} KB, the most for such a file.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def _parse(path: Path, text: str) -> Any:
    try:
        return _Builder(path, text).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        hint = next(hint for sign, hint in _HINTS.items() if sign in str(error.problem))
        raise UserError(f"{path}:{line}: this is not YAML: {error.problem}{context}. {hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path}:{line}: holds a control character. Save the file as UTF-8 text.") from None


class _Anchor(NamedTuple):
    node: Any
    nodes: int
    bytes: int
    depth: int  # of the levels below it


class _Builder:
    """Works from the parser's events, so as to stop runaway aliases and nesting before they grow."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._events = self._parse(text)
        self._anchors: dict[str, _Anchor] = {}
        self._nodes = self._bytes = 0

    def document(self) -> Any:
        roots = [self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        roots = [root for root in roots if root != ""]
        if not roots:
            raise UserError(f"{self._path}:1: the file is empty. It should start with 'version: 1'.")
        if len(roots) > 1:
            raise fault(roots[1], "a second YAML document starts here. Remove the '---' above it.")
        return roots[0]

    def _node(self, event: Any, depth: int) -> Any:
        where = f"{self._path}:{event.start_mark.line + 1}"
        nodes_before, bytes_before = self._nodes, self._bytes
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise UserError(f"{where}: *{event.anchor} names no finished anchor. Define it further up.")
            anchor = self._anchors[event.anchor]
            self._count(where, anchor.nodes, anchor.bytes, depth + anchor.depth)
            return anchor.node
        self._count(where, 1, 0, depth)
        node: Any
        if isinstance(event, yaml.ScalarEvent):
            if escape := _NO_CHARACTER.search(event.value):
                raise UserError(f"{where}: the escape {quote(escape[0])} is no character. Remove it.")
            self._count(where, 0, len(event.value.encode()), depth)
            node = _located(Text(event.value), where)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = _located(Items(self._children(depth)), where)
        else:
            node = _located(_pair_up(list(self._children(depth))), where)
        if event.anchor:
            size = self._nodes - nodes_before, self._bytes - bytes_before
            self._anchors[event.anchor] = _Anchor(node, *size, _depth_below(node))
        return node

    def _count(self, where: str, nodes: int, size: int, depth: int) -> None:
        self._nodes += nodes
        self._bytes += size
        if self._bytes > MAX_BYTES or self._nodes > MAX_NODES or depth > MAX_DEPTH:
            raise UserError(
                f"{where}: with its aliases expanded, a file has at most {MAX_BYTES // 1024} KB, "
                f"{MAX_NODES:,} values and {MAX_DEPTH} levels."
            )

    def _parse(self, text: str) -> Iterator[Any]:
        loader = yaml.SafeLoader(text)
        try:
            while loader.check_event():
                yield loader.get_event()  # type: ignore[no-untyped-call]
        except (ValueError, OverflowError):  # as from "\U00110000"
            raise UserError(
                f"{self._path}:{loader.line + 1}: an escape or a number is out of range."
            ) from None

    def _children(self, depth: int) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)


def _depth_below(node: Any) -> int:
    children = node.values() if isinstance(node, Fields) else node if isinstance(node, Items) else ()
    return max((1 + _depth_below(child) for child in children), default=0)


def _pair_up(children: list[Any]) -> Fields:
    fields, merged = Fields(), []
    for written, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(written, Text):
            raise fault(written, "a key must be a plain word.")
        key = _located(Text(normalized(written)), written.where)
        if key in fields:
            raise fault(
                key, f"{quote(key)} was already given at {fields.key(key).where}. Keep one of the two."
            )
        fields[key] = value
    if "<<" in fields:
        merged = as_list(fields.pop(Text("<<")))
    for other in merged:
        if not isinstance(other, Fields):
            raise fault(other, "'<<' merges mappings only.")
        fields.update({key: value for key, value in other.items() if key not in fields})
    return fields


def _check_version(document: Any) -> None:
    version = document.get(Text("version")) if isinstance(document, Fields) else None
    if isinstance(version, Text) and version.strip() not in ("1", "1.0"):
        raise fault(version, f"version {quote(version)} is unknown. Write 'version: 1', or upgrade attngen.")


def _explain(error: Any) -> UserError:
    node, schema = error.instance, error.schema
    if error.validator == "additionalProperties":
        key = next(key for key in node if key not in schema["properties"])
        return fault(key, f"{quote(key)} is not a key here. {suggest(key, schema['properties'])}")
    if error.validator == "required":
        key = next(key for key in schema["required"] if key not in node)
        return fault(node, f"'{key}' is missing. Give it as {schema['properties'][key]['description']}.")
    name = next((f"'{step}'" for step in reversed(error.absolute_path) if isinstance(step, str)), "the file")
    return fault(node, f"{name} has {_describe(node)} where it needs {schema['description']}.")


def _describe(node: Any) -> str:
    if not node:
        return "nothing"
    return quote(node) if isinstance(node, Text) else "a list" if isinstance(node, Items) else "a mapping"
