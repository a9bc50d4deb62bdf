"""Which module classes a branch changes, and what the source says about how to build them."""

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from codemods import engine
from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import module_of, parent
from codemods.options import Options
from migrate_ddp.git.repository import Repository
from migrate_ddp.verify.rule_commits import rules_behind

_MOST_CALLS = 5

Span = tuple[int, int]


@dataclass(frozen=True)
class Target:
    """A module class to probe."""

    path: str
    name: str
    lines: Span
    """The first and last line of the class in the original."""
    changed: dict[str, list[Span]]
    """The statements that the branch removed from its methods ("before") and added ("after")."""
    only_legacy: bool
    """Whether no replication rule and no commit of the user's changed the class."""
    builders: list[tuple[str, str]]
    """The class and its subclasses, each by its file and name."""
    calls: list[dict[str, Any]]
    """The literal arguments, by position or name, in the project's calls of those classes."""


def find(repository: Repository, base: str, commit: str) -> tuple[list[Target], dict[str, Any]]:
    """Returns the changed module classes, and the literal defaults of the project's argparse options."""
    changed = [path for path in repository.changed_files(base, commit) if path.endswith(".py")]
    options = Options(folder_name=repository.project.name)
    old, new = (engine.index(repository.sources(it).files, options)[0] for it in (base, commit))
    targets = []
    for after in new.classes.modules:
        path = module_of(after).path
        before = _top_level_class(old, path, after.name) if path in changed else None
        if before is None or not isinstance(parent(after), ast.Module) or ast.dump(before) == ast.dump(after):
            continue
        groups = _groups_that_changed(repository, base, commit, path, after)
        if groups != {"ddp"}:  # the DDP conversion does not change how a replica behaves
            builders = [after, *new.classes.descendants(after)[:_MOST_CALLS]]
            target = Target(
                path,
                after.name,
                (before.lineno, before.end_lineno or 0),
                {"before": _only_in(before, after), "after": _only_in(after, before)},
                groups - {"ddp"} == {"legacy"},
                [(module_of(it).path, it.name) for it in builders],
                [call for it in builders for call in _calls(new, it.name)],
            )
            targets.append(target)
    return targets, dict(_option_defaults(new)) if targets else {}


def _top_level_class(project: Project, path: str, name: str) -> ast.ClassDef | None:
    body = module.tree.body if (module := project.module(path)) else []
    return next((it for it in reversed(body) if isinstance(it, ast.ClassDef) and it.name == name), None)


def _groups_that_changed(
    repository: Repository, base: str, commit: str, path: str, cls: ast.ClassDef
) -> set[str]:
    """The groups of the rules that changed the class, by `git blame`. A user's commit counts as ""."""
    lines = f"-L{cls.lineno},{cls.end_lineno}"
    blame = repository.git(
        "blame", "-sl", "--no-ignore-revs-file", lines, f"{base}..{commit}", "--", repository.prefix + path
    )
    authors = {row.split()[0] for row in blame.split("\n") if not row.startswith("^")}
    rules = rules_behind(repository, base, commit)
    return {rules[it].group if it in rules else "" for it in authors}


def _only_in(cls: ast.ClassDef, other: ast.ClassDef) -> list[Span]:
    known = {text for text, _ in _statements(other)}
    return [span for text, span in _statements(cls) if text not in known]


def _statements(cls: ast.ClassDef) -> Iterator[tuple[str, Span]]:
    """Yields the first line of each statement in the methods, and its span without its body."""
    for method in (it for it in cls.body if isinstance(it, ast.FunctionDef)):
        for node in (node for top in method.body for node in ast.walk(top) if isinstance(node, ast.stmt)):
            body = getattr(node, "body", None)
            end = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
            if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                yield f"{method.name}: {ast.unparse(node).splitlines()[0]}", (node.lineno, end)


def _literals(pairs: list[tuple[Any, ast.expr]]) -> Iterator[tuple[str, str]]:
    for key, node in pairs:
        with contextlib.suppress(ValueError, TypeError):
            yield str(key), repr(ast.literal_eval(node))


def _calls(project: Project, name: str) -> list[dict[str, Any]]:
    found = []
    for module in project.mentioning(name):
        for call in module.nodes(ast.Call):
            if getattr(call.func, "id", None) == name or getattr(call.func, "attr", None) == name:
                pairs = [*enumerate(call.args), *((it.arg, it.value) for it in call.keywords if it.arg)]
                if (arguments := dict(_literals(pairs))) and arguments not in found:
                    found.append(arguments)
    return [{"class": name, "arguments": arguments} for arguments in found[:_MOST_CALLS]]


def _option_defaults(project: Project) -> Iterator[tuple[str, str]]:
    for attribute in project.attributes("add_argument"):
        if isinstance(call := parent(attribute), ast.Call):
            flags = [str(it.value) for it in call.args if isinstance(it, ast.Constant)]
            name = max(flags, key=len, default="").lstrip("-").replace("-", "_")
            yield from _literals([(name, it.value) for it in call.keywords if it.arg == "default"])
