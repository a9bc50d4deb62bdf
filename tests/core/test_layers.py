"""Which of the project's modules may import which."""

import ast
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("codemods", "migrate_ddp")
    for path in (ROOT / package).rglob("*.py")
}


def imports_in(node, package):
    """Those in functions too, but not those that only a type checker makes."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        origin = resolve_name("." * node.level + (node.module or ""), package)
        yield from (name if (name := f"{origin}.{alias.name}") in FILES else origin for alias in node.names)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from imports_in(child, package)


@pytest.fixture(scope="module")
def imports():
    return {
        name: set(imports_in(ast.parse(path.read_bytes()), ".".join(path.parent.relative_to(ROOT).parts)))
        for name, path in FILES.items()
    }


def test_there_is_no_cycle(imports):
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, which names the modules
    assert order.index("codemods.engine") < order.index("migrate_ddp.migration.pipeline")


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_the_library_needs_neither_the_application_nor_git_nor_torch(imports):
    library = (name for name in imports if within(name, "codemods") and not within(name, "codemods.support"))
    forbidden = ("migrate_ddp", "git", "subprocess", "torch")
    assert [(name, it) for name in library for it in imports[name] if within(it, *forbidden)] == []


@pytest.mark.parametrize(
    ("package", "more"),
    [
        ("codemods.support", ()),
        ("migrate_ddp.injected.confinement", ()),
        ("migrate_ddp.injected.virtual_gpu", ("pytest",)),
        ("migrate_ddp.injected.watcher", ("pytest", "_migrate_ddp_virtual_gpu")),
    ],
)
def test_what_runs_in_the_users_interpreter_needs_only_torch(imports, package, more):
    allowed = (package, "torch", *more, *sys.stdlib_module_names)
    inside = (name for name in imports if within(name, package))
    assert [(name, it) for name in inside for it in imports[name] if not within(it, *allowed)] == []


@pytest.mark.parametrize(
    ("package", "order"),
    [
        ("codemods", "support results options analysis editing rules diagnose proposals engine"),
        ("codemods.analysis", "source inference pytorch"),
        (
            "migrate_ddp",
            "errors wording progress results injected project git verify report migration batch cli __main__",
        ),
    ],
)
def test_each_part_imports_only_those_before_it(imports, package, order):
    order = order.split()
    part = {
        name: name.removeprefix(f"{package}.").split(".")[0]
        for name in FILES
        if name.startswith(f"{package}.")
    }
    assert set(part.values()) == set(order)
    pairs = ((name, it) for name in part for it in imports[name] if it in part)
    assert [(name, it) for name, it in pairs if order.index(part[it]) > order.index(part[name])] == []
