"""Rewrite the table in docs/reference/options.md from the options that the package declares."""

import re
from pathlib import Path

from pytest_isolate._model.catalogue import OPTIONS, flag

PAGE = Path(__file__).parent.parent / "docs/reference/options.md"
TABLE = re.compile(r"^\| Option \| Meaning \|\n(?:\|.*\n)*", re.M)


def row(name: str, metavar: str, description: str) -> str:
    usage = f"{flag(name)}[={metavar}]" if name == "mode" else f"{flag(name)}={metavar}"
    text = re.sub(r"[\\|*<\[]", lambda match: f"&#{ord(match[0])};", description)
    text = re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", text)
    return f"| `{usage}` | {text} |\n"


def main(page: Path = PAGE) -> None:
    rows = "".join(row(name, *declared) for name, declared in OPTIONS.items())
    before, after = TABLE.split(page.read_text(encoding="utf-8"))
    page.write_text(f"{before}| Option | Meaning |\n|---|---|\n{rows}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
