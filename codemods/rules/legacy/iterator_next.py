import ast
from collections.abc import Iterator

from codemods.analysis.inference.dataflow import origins
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    arguments,
    call_of,
    function_of,
    last_name,
    module_of,
    own_nodes,
    text,
)
from codemods.editing.edits import fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries.fallbacks import has_fallback

_ITERATOR_FACTORIES = ("iter", "enumerate", "zip", "map", "open", "csv.reader", "csv.DictReader", "os.walk")


def find(project: Project) -> Iterator[Diagnosis]:
    for member in project.attributes("next"):
        call = call_of(member)
        if not call or arguments(call) or has_fallback(call):
            continue
        made = [it for it in origins(project, member.value) if not isinstance(it, ast.Constant)]
        if made and all(_makes_iterator(project, it) for it in made) and not _has_next(project, member.value):
            fault = f"`{text(member.value)}` is an iterator, which has no method `next` any more"
            if scopes.bindings_by_scope(module_of(call), "next").keys() & {
                function_of(call),
                module_of(call).tree,
            }:
                yield Diagnosis(call, f"{fault}; call its `__next__`")
            else:
                yield Diagnosis(
                    call, f"{fault}; the fix calls `next()`", fix(replace(call, "next(", member.value, ")"))
                )


def _makes_iterator(project: Project, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.GeneratorExp)
    return (
        last_name(node.func) == "__iter__"
        or any(
            name in _ITERATOR_FACTORIES or name.startswith("itertools.") for name in project.names(node.func)
        )
        or any(own_nodes(target.node, ast.Yield) for target in project.calls.targets(node))
    )


def _has_next(project: Project, node: ast.expr) -> bool:
    """Whether it is an instance of one of the project's classes that defines `next`."""
    classes = (value.cls for value in project.infer(node) if isinstance(value, Instance))
    return any(project.classes.members(cls, "next") for cls in classes)


RULE = Rule(
    name="iterator-next",
    group="legacy",
    title="Call next() on iterators",
    finds="""`batches.next()` on the result of `iter`, a generator or a reader. Objects with a `next` of their
        own, such as progress bars and prefetchers, are left alone.""",
    why="Iterators have no method `next` in Python 3. A DataLoader's iterator kept one until torch 1.13.",
    error="AttributeError: '_SingleProcessDataLoaderIter' object has no attribute 'next'",
    remedy="The call becomes `next(batches)`.",
    example=Example(
        """
        def first(loader):
            batches = iter(loader)
            return batches.next()
        """,
        """
        def first(loader):
            batches = iter(loader)
            return next(batches)
        """,
    ),
    find=find,
)
