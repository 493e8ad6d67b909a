"""Let a page link to a file of the repository outside docs/, as it can on a code host."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PARENT_LINK = re.compile(r"(?<=\]\()\.\./[^)]+")


def copy_uri(target: Path) -> str | None:
    """Where the site keeps its copy of a file that lies outside docs/. The suffix makes browsers show it."""
    if target.is_relative_to(DOCS) or not target.is_file():
        return None
    return f"source/{target.relative_to(ROOT).as_posix()}.txt"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page in files.documentation_pages():
        for link in PARENT_LINK.findall(page.content_string):
            target = ((DOCS / page.src_uri).parent / link).resolve()
            if (uri := copy_uri(target)) and uri not in files.src_uris:
                included = InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, uri, abs_src_path=str(target), inclusion=included))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    folder = (DOCS / page.file.src_uri).parent

    def to_copy(link: re.Match[str]) -> str:
        uri = copy_uri((folder / link[0]).resolve())
        return os.path.relpath(DOCS / uri, folder) if uri else link[0]

    return PARENT_LINK.sub(to_copy, markdown)
