"""`python -m codemods.rules FOLDER` writes the rules' pages."""

import sys
from pathlib import Path

from codemods.rules import RULES


def pages() -> dict[str, str]:
    """The index and each rule's page, by file name."""
    head = ["# Rules", "", "Fixes are applied in this order.", "", "| Rule | Group | Fix |", "|---|---|---|"]
    rows = [f"| [{rule.name}]({rule.name}.md) | {rule.group} | {rule.title} |" for rule in RULES.values()]
    index = "\n".join([*head, *rows, ""])
    return {"README.md": index} | {f"{name}.md": rule.page() for name, rule in RULES.items()}


def write_pages(folder: Path) -> list[str]:
    """Writes the pages that are missing or out of date, and returns their names."""
    written = []
    for name, page in pages().items():
        path = folder / name
        if not path.exists() or path.read_text(encoding="utf-8") != page:
            path.write_text(page, encoding="utf-8")
            written.append(name)
    return written


if __name__ == "__main__":
    write_pages(Path(sys.argv[1]))
