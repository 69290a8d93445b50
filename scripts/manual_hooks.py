"""What MkDocs adds to docs/ when it builds the site.

The pages are written for a git host, so they link to files outside docs/. Each such file becomes a page.
A line `<!-- generated: MODULE:FUNCTION WORD ... -->` becomes the Markdown that the function returns.
"""

import os
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
ROOT_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changelog.md",
}
_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
_CODE = re.compile(r"`[^`\n]+`")
_GENERATED = re.compile(r"^<!-- generated: (.+) -->$", re.MULTILINE)


def on_config(config: MkDocsConfig) -> None:
    sys.path.append(str(ROOT))  # for `benchmarks`, which is not installed


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = [*ROOT_PAGES, *DOCS.rglob("*.md")]
    linked = {target for page in pages for target in _targets(page) if target.is_file()}
    for path, name in ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    for path in sorted(linked - ROOT_PAGES.keys()):
        if not path.is_relative_to(DOCS):
            listing = File.generated(config, _name_on_site(path), content=_listing(path))
            listing.inclusion = InclusionLevel.NOT_IN_NAV
            files.append(listing)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.abs_src_path is None:  # a listing
        return markdown
    folder, folder_on_site = Path(page.file.abs_src_path).parent, Path(page.file.src_uri).parent

    def relink(link: re.Match[str]) -> str:
        return os.path.relpath(_name_on_site((folder / link[0]).resolve()), folder_on_site)

    markdown = _GENERATED.sub(_generate, _LINK.sub(relink, markdown))
    # In a table, a git host needs the bars of inline code escaped. Python-Markdown would show the backslash.
    return _CODE.sub(lambda code: code[0].replace(r"\|", "|"), markdown)


def gen_kernels(*arguments: str) -> str:
    """For a page that shows what the command prints."""
    return subprocess.check_output([sys.executable, "-m", "attngen_generator", *arguments], text=True)


def _generate(line: re.Match[str]) -> str:
    function, *words = line[1].split()
    return str(pkgutil.resolve_name(function)(*words))


def _targets(page: Path) -> Iterator[Path]:
    return ((page.parent / link).resolve() for link in _LINK.findall(page.read_text(encoding="utf-8")))


def _name_on_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return ROOT_PAGES.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def _listing(path: Path) -> str:
    return f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}````\n"
