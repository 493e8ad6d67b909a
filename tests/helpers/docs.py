"""The examples in the docs."""

import re

from helpers.harness import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def write_files(project, page):
    """An example that starts with a file's name in a comment is that file."""
    names = []
    for block in blocks(page, "(?:python|toml)"):
        names.append(block.partition("\n")[0].removeprefix("# "))
        project.write(names[-1], block)
    return names
