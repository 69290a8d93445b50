"""The manual names paths that exist, lists every public name, and draws the masks as they are."""

import re
from fnmatch import fnmatchcase
from xml.etree import ElementTree

import pytest
import torch
from tests.support.paths import ROOT

import attngen
from attngen_families.registry import headers
from attngen_generator.render.c_headers import path_of

TREES = [
    ".ci",
    "benchmarks",
    "build",
    "docs",
    "examples",
    "families",
    "generator",
    "scripts",
    "specs",
    "src",
    "templates",
    "tests",
]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_ENDINGS = ("/", ".h", ".cuh", ".cpp", ".j2", ".py")
IN_AN_OUTPUT_FOLDER = ("build/out", "generated/", "include/", "lib/", "work/")
PATHS = [
    f"/{path.relative_to(ROOT)}"
    for tree in TREES
    for path in (ROOT / tree).glob("*" if tree == "build" else "**/*")
    if "__pycache__" not in path.parts
]
PATHS += [f"/{name}" for name in (*TREES, *(f"include/{path_of(module.__name__)}" for module in headers()))]


def named_paths(text):
    """Words of commands and of inline code that start at the root, or end as a source file or folder does."""
    commands = re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)
    inline = re.findall(r"`([^`\n]+)`", re.sub(r"^```.*?^```", "", text, flags=re.M | re.S))
    for word in " ".join(commands + inline).split():
        if re.fullmatch(r"[\w.*][\w.*/-]*", word) and not word.startswith(IN_AN_OUTPUT_FOLDER):
            if "/" in word and word.partition("/")[0] in TREES and not word.endswith("/"):
                yield f"/{word}"
            elif word.endswith(SOURCE_ENDINGS) and not re.fullmatch(r"\.\w+", word):
                yield f"*/{word.rstrip('/')}"


def missing_paths(text):
    """A word in capitals stands for any name. A page may also name a file that it shows in full."""
    shown = [f"/{name}" for name in re.findall(r"^`(\S+)`:\n\n```(?!diff)", text, re.M)]
    patterns = (re.sub(r"(?<=/)[A-Z]+(?=/|$)", "*", path) for path in named_paths(text))
    return [pattern for pattern in patterns if not any(fnmatchcase(path, pattern) for path in PATHS + shown)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_that_a_page_names_exists(page):
    text = page.read_text(encoding="utf-8")
    links = re.findall(r"\]\(([\w./-]+)[#)]", text)
    assert missing_paths(text) + [link for link in links if not (page.parent / link).exists()] == []


def test_stale_paths_are_found():
    text = "`tests/gone`, `gone/`, `ptx/gone.cuh`, `templates/FAMILY/`\n```sh\nscripts/gone --all\n```"
    assert missing_paths(text) == ["/scripts/gone", "/tests/gone", "*/gone", "*/ptx/gone.cuh"]


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    listed = re.findall(r"^::: attngen\.(\w+)$", pages, re.M)
    assert sorted(listed) == sorted({*attngen.__all__, "compat"} - {"__version__"})


def indices(values):
    return torch.tensor(values, dtype=torch.int32)


BLOCKS = torch.tensor([[[[1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1]]]]).bool()
MASKS = {
    "causal": {"causal": True},
    "window": {"causal": False, "window": (2, 0)},
    "chunks": {"causal": True, "chunk_size": 3},
    "ranges": {"causal": True, "key_ranges": indices([[(2, 6) if 2 <= i < 6 else (0, 0) for i in range(8)]])},
    "blocks": {"causal": False, "mask": attngen.Mask.from_blocks(BLOCKS, (2, 2))},
    "tree": {"causal": True, "tree_mask": indices([[[0b1], [0b11], [0b101], [0b1011], [0b10101]]])},
}


@pytest.mark.parametrize("name", MASKS)
def test_a_drawn_mask_is_what_its_options_give(name):
    drawn = torch.zeros(8, 8, dtype=torch.bool)
    for path in ElementTree.parse(ROOT / "docs/pictures/masks.svg").findall(f"*[@id='{name}']/{{*}}path"):
        for first, query, count in re.findall(r"M(\d) (\d)h(\d)", path.get("d")):
            drawn[int(query), int(first) : int(first) + int(count)] = True
    drawn = drawn[drawn.any(1)]
    q, cache = torch.zeros(1, len(drawn), 1, 8), torch.eye(8)[None, :, None]  # so the output is the weights
    weights = attngen.paged_attention(q, cache, cache, indices([[0]]), indices([8]), **MASKS[name])
    assert torch.equal(weights[0, :, 0] > 0, drawn)
