"""What docs/architecture.md tells a contributor to use exists, and its rule works."""

import pkgutil
import re
from inspect import cleandoc
from operator import attrgetter
from pathlib import Path

from codemods.rules import RULES
from tests.helpers import project_of, rewritten

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
PLACEHOLDERS = re.compile("GROUP|old_sigmoid|ddp_support")


def test_its_paths_exist():
    folders = [ROOT / name for name in ("codemods", "migrate_ddp", "tests", "docs")]
    existing = [path.as_posix() for folder in folders for path in (folder, *folder.rglob("*"))]
    named = [path for path in re.findall(r"`([\w/]+(?:/|\.py))`", PAGE) if not PLACEHOLDERS.search(path)]
    assert [path for path in named if not any(it.endswith(f"/{path.rstrip('/')}") for it in existing)] == []


def test_its_names_exist():
    project = project_of("")
    roots = {"project": project, "module": project.modules[0]}
    names = re.findall(r"`((?:project|module)\.\w+)", PAGE)
    for owner, members in re.findall(r"`([\w.]+)`: (`\w+`(?:, `\w+`)*)", PAGE):
        names += [f"{owner}.{member}" for member in re.findall(r"\w+", members)]
    assert len(names) > 50
    for name in names:
        root, *members = name.split(".")
        if root in roots:
            attrgetter(".".join(members))(roots[root])
        else:
            pkgutil.resolve_name(name if root == "tests" else f"codemods.{name}")


def test_its_rule_works(monkeypatch):
    scope = {}
    exec(next(it for it in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "RULE =" in it), scope)
    rule = scope["RULE"]
    monkeypatch.setitem(RULES, rule.name, rule)
    assert (
        rewritten(rule.example.before, rule.name)["model.py"].decode() == cleandoc(rule.example.after) + "\n"
    )
