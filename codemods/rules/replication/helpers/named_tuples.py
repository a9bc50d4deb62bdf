"""Objects that `scatter` and `gather` cannot look into, and the fix that makes a dataclass a `NamedTuple`."""

import ast
import re
from collections.abc import Iterable
from functools import partial

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import fields, taken_from, trace
from codemods.analysis.inference.values import Class, Container, Instance, Made, Tensor, Value
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    Def,
    call_taking,
    is_load,
    last_name,
    module_of,
    parent,
    root_of,
    text,
)
from codemods.editing.edits import Fix, Splice

AS_NAMED_TUPLE = "the fix makes it a `NamedTuple`"
_FOR_DATACLASSES = ("asdict", "astuple", "fields", "replace", "is_dataclass")


def opaque_type(project: Project, value: Value) -> tuple[str, ast.ClassDef | None] | None:
    """If `scatter` and `gather` cannot look into a value, its type's name and the project's class, if any."""
    classes = project.classes
    if isinstance(value, Container) and value.kind == "record" and isinstance(value.node, ast.Call):
        maker = min(project.infer(value.node.func), key=lambda it: not isinstance(it, Class))
        if not isinstance(maker, Class):
            return None if isinstance(maker, Made) else (last_name(value.node.func), None)
        value = Instance(maker.node)
    if not isinstance(value, Instance) or classes.external_bases(value.cls) - {"object"}:
        return None
    is_known = all(
        len(classes.mro(cls)) > 1 or text(base) == "object"
        for cls in classes.mro(value.cls)
        for base in cls.bases
    )
    return (value.cls.name, value.cls) if is_known else None


def as_named_tuples(project: Project, classes: Iterable[ast.ClassDef | None]) -> dict[ast.ClassDef, Fix]:
    """The fix for each class that can become a `NamedTuple`. Those in one file share a fix and its import."""
    by_module: dict[Module, list[ast.ClassDef]] = {}
    for cls in dict.fromkeys(classes):
        if cls is None or not _is_plain_dataclass(project, cls) or not _is_only_read(project, cls):
            continue
        if all("Tensor" in text(field.annotation) for field in fields(cls)):
            by_module.setdefault(module_of(cls), []).append(cls)
    found: dict[ast.ClassDef, Fix] = {}
    for module, group in by_module.items():
        if (imports := _import_edits(module, group)) is not None:
            edits = [*imports, *(edit for cls in group for edit in _header_edits(module, cls))]
            found |= dict.fromkeys(group, Fix(tuple(edits), safe=not _checks_for_tuples(project)))
    return found


def _is_plain_dataclass(project: Project, cls: ast.ClassDef) -> bool:
    decorators = [getattr(it, "func", it) for it in cls.decorator_list]
    if [project.names(it) for it in decorators] != [{"dataclasses.dataclass"}]:
        return False
    options = {word.arg for word in getattr(cls.decorator_list[0], "keywords", ())}
    names = [last_name(it.target) for it in fields(cls)] + [it.name for it in cls.body if isinstance(it, Def)]
    return (
        not (cls.bases or cls.keywords or project.classes.descendants(cls) or options - {"frozen", "slots"})
        and all(isinstance(it, ast.AnnAssign | Def | ast.Expr) for it in cls.body)
        and not any(name.startswith("_") for name in names)
        and not any(isinstance(it.value, ast.Call) or "Var" in text(it.annotation) for it in fields(cls))
    )


def _is_only_read(project: Project, cls: ast.ClassDef) -> bool:
    """Whether no instance is assigned to, or used with `vars`, `asdict` or similar.

    A tuple allows neither.
    """

    wrapped_calls = project.fact(Scattering).calls

    def may_be_one(node: ast.expr) -> bool:
        kinds = (opaque_type(project, value) for value in project.infer(node))
        sources = (it for it, _ in trace([(node, ())], partial(taken_from, project)))
        return any(kind and kind[1] is cls for kind in kinds) or any(it in wrapped_calls for it in sources)

    def may_be_unknown(node: ast.expr) -> bool:
        return not all(isinstance(value, Instance | Made | Container) for value in project.infer(node))

    names = [last_name(field.target) for field in fields(cls)]
    owners = [it.value for it in project.attributes(*names) if not is_load(it)]
    helpers = (f"dataclasses.{name}" for name in _FOR_DATACLASSES)
    owners += [call.args[0] for call in project.calls_to(*helpers) if call.args]
    if any(may_be_one(owner) or may_be_unknown(owner) for owner in owners):
        return False
    others = [call.args[0] for call in project.calls_to("vars", "setattr") if call.args]
    others += [it.value for it in project.attributes("__dict__")]
    others += [
        it.value
        for module in {*project.mentioning(cls.name), *map(module_of, wrapped_calls)}
        for it in module.nodes(ast.Attribute)
        if not is_load(it)
    ]
    return not any(map(may_be_one, others))


def _checks_for_tuples(project: Project) -> bool:
    """Whether an `isinstance(x, tuple)` in the project may give another result after the fix."""
    tests = (
        call_taking(parent(it) if isinstance(parent(it), ast.Tuple) else it)
        for it in project.calls.mentions("tuple")
    )
    asked = (call.args[0] for call in tests if call and last_name(call.func) == "isinstance")
    return any(
        not isinstance(value, Tensor) and getattr(value, "kind", "record") == "record"
        for node in asked
        for value in project.infer(node)
    )


def _header_edits(module: Module, cls: ast.ClassDef) -> list[Splice]:
    first, last = cls.decorator_list[0].lineno, cls.decorator_list[0].end_lineno or 0
    start, line_start = module.line_starts[first - 1], module.line_starts[last]
    comment = re.search(r"#.*", module.text[module.span(cls.decorator_list[0])[1] : line_start], re.DOTALL)
    indentation = module.text[start : module.text.index("@", start)]
    colon = module.text.index(":", module.span(cls)[0])
    name_end = module.text.index(cls.name, module.span(cls)[0] + len("class")) + len(cls.name)
    return [
        Splice(module, start, line_start, indentation + comment[0] if comment else ""),
        Splice(module, name_end, colon, "(NamedTuple)"),
    ]


def _import_edits(module: Module, classes: list[ast.ClassDef]) -> list[Splice] | None:
    """`NamedTuple` is imported beside `dataclass`, or in its place if that is not needed any more."""
    decorators = [root_of(cls.decorator_list[0]) for cls in classes]
    (alias, *others) = scopes.bindings(decorators[0]) if isinstance(decorators[0], ast.Name) else [None]
    if others or not isinstance(alias, ast.alias) or parent(statement := parent(alias)) is not module.tree:
        return None
    taken = scopes.bindings_by_scope(module, "NamedTuple")
    if taken and [getattr(parent(it), "module", "") for it in taken.get(module.tree, ())] != ["typing"]:
        return None
    start, end = module.span(statement)
    is_needed = len(getattr(statement, "names", ())) > 1 or any(
        use not in decorators for use in module.names[scopes.bound_name(alias)]
    )
    newline = re.search(r"\r\n?|\n", module.text[end:])
    assert newline  # a class follows
    new = "" if taken else "from typing import NamedTuple"
    if not is_needed and (new or newline.start() == 0):
        return [Splice(module, start, end if new else end + newline.end(), new)]
    return [Splice(module, end + newline.end(), end + newline.end(), new + newline[0])] if new else []
