"""Within each tree, a folder uses only itself and those that are listed before it."""

import ast
import re
from collections import Counter

import pytest

from attngen_families.registry import FOLDERS as FAMILIES
from tests.support.paths import ROOT

MOST_FILES = 20

# "" stands for what lies directly in the tree's root.
PYTHON_TREES = {
    "families/attngen_families": ["", *FAMILIES],
    "generator/attngen_generator": ["", "spec", "plan", "render", "build", "deploy", "tune", "cli"],
    "src/attngen": [
        "_core",
        *(f"_families/{name}" for name in FAMILIES),
        "_harness",
        "_layer",
        "compat",
        "integrations",
        "reference",
        "",
    ],
}
TEMPLATE_FOLDERS = ["device", "host", "binding", *FAMILIES]
OUTSIDE = {
    "families/attngen_families": {"attngen", "attngen_generator", "torch", "jinja2"},
    "generator/attngen_generator": {"attngen", "torch"},
    "src/attngen": {"attngen_generator", "jinja2"},
}


def folder_of(path, folders):
    return max((folder for folder in folders if f"{path}/".startswith(f"{folder}/")), key=len, default="")


def imported_names(path):
    nodes = [ast.parse(path.read_bytes())]
    for node in nodes:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            nodes += node.orelse
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        else:
            nodes += ast.iter_child_nodes(node)


def may_use_public_names(source):
    """As a user does: the cases test those names, and the rest is built on them."""
    return "cases" in source.parts or source.parts[0] in ("_layer", "compat", "integrations")


@pytest.mark.parametrize("tree", PYTHON_TREES)
def test_imports_point_one_way(tree):
    folders, faults = PYTHON_TREES[tree], []
    for path in (ROOT / tree).rglob("*.py"):
        source = path.relative_to(ROOT / tree)
        own = folder_of(source.parent.as_posix(), folders)
        for name in imported_names(path) if path.name != "__main__.py" else ():
            package, *inner = name.split(".")
            used = folder_of("/".join(inner), folders)
            is_public = package == "attngen" and used in ("", "reference")
            is_later = tree.endswith(f"/{package}") and folders.index(used) > folders.index(own)
            if package in OUTSIDE[tree] or (is_later and not (is_public and may_use_public_names(source))):
                faults.append(f"{source} imports {name}")
    assert not faults


def test_includes_point_one_way():
    faults = []
    for own in TEMPLATE_FOLDERS:
        later = TEMPLATE_FOLDERS[TEMPLATE_FOLDERS.index(own) + 1 :]
        for path in (ROOT / "templates" / own).rglob("*.*"):
            used = re.findall(r'(?:include|import|from) "(\w+)/', path.read_text())
            faults += [f"{path.relative_to(ROOT)} includes from {name}" for name in used if name in later]
    assert not faults


@pytest.mark.parametrize(
    "tree", ["families/attngen_families", "templates", "src/attngen/_families", "tests/families"]
)
def test_a_family_has_one_name_in_every_tree(tree):
    folders = {path.name for path in (ROOT / tree).iterdir() if path.is_dir()}
    assert folders - {"__pycache__", "device", "host", "binding", "include"} == set(FAMILIES)


def test_no_folder_is_a_heap():
    trees = ("benchmarks", "families", "generator", "src", "templates", "tests")
    files = (path for tree in trees for path in (ROOT / tree).rglob("*") if path.is_file())
    counts = Counter(path.parent for path in files if path.suffix != ".pyc")
    assert not [folder for folder, count in counts.items() if count > MOST_FILES]
