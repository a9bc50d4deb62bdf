"""`python -m codemods.rules FOLDER` writes the rules' pages."""

import sys
from pathlib import Path

from codemods.rules import RULES


def pages() -> dict[str, str]:
    rows = [f"| [{rule.name}]({rule.name}.md) | {rule.group} | {rule.title} |" for rule in RULES.values()]
    head = ["# Rules", "", "Fixes are applied in this order.", "", "| Rule | Group | Fix |", "|---|---|---|"]
    return {"README.md": "\n".join([*head, *rows, ""])} | {
        f"{name}.md": rule.page() for name, rule in RULES.items()
    }


if __name__ == "__main__":
    for name, page in pages().items():
        Path(sys.argv[1], name).write_text(page, encoding="utf-8")
