import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import argument, call_of, is_spread, module_of, parent, root_of, text
from codemods.editing.edits import AddArgument, Edit, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries import uses
from codemods.rules.legacy.libraries.entries import Entry
from codemods.rules.legacy.libraries.fallbacks import has_fallback
from codemods.rules.legacy.libraries.import_lines import Import, rewrite_import
from codemods.rules.legacy.libraries.spelling import Spelling, Unspellable


@dataclass
class _Repair:
    place: ast.AST
    entry: Entry
    edits: list[Edit] | None = None
    """None if there is no fix."""
    imports_used: set[ast.alias] = field(default_factory=set)


def find(project: Project) -> Iterator[Diagnosis]:
    by_import: dict[ast.AST, list[_Repair]] = {}
    for node, entries in uses.read(project):
        if repair := _repair_use(project, node, entries):
            by_import.setdefault(_import_of(node) or node, []).append(repair)
    for origin, repairs in by_import.items():
        edits = [edit for repair in repairs for edit in repair.edits or ()]
        if isinstance(origin, ast.alias) and _is_left_unused(project, origin, repairs):
            statement = parent(origin)
            assert isinstance(statement, Import)
            yield from _diagnoses(project, repairs, [*edits, rewrite_import(statement, {origin: ""})])
        else:
            yield from (it for repair in repairs for it in _diagnoses(project, [repair], repair.edits or []))
    for module in project.modules:
        yield from _imports(project, module)


def _imports(project: Project, module: Module) -> Iterator[Diagnosis]:
    """Fixes the imports of removed names. The names of one statement share one edit."""
    groups: dict[tuple[ast.AST, bool], dict[ast.alias, _Repair]] = {}
    for alias, entries in uses.imported(project, module).items():
        entry = entries[-1]
        reads = [it for it in module.names.get(scopes.bound_name(alias), ()) if alias in scopes.bindings(it)]
        if any(it.arguments for it in entries):
            calls = [_repair_use(project, it, entries) for it in reads if not has_fallback(it)]
            if _still_exists(entry):
                yield from (
                    it for call in calls if call for it in _diagnoses(project, [call], call.edits or [])
                )
                continue
            is_fixed = all(call and call.edits for call in calls) and not _is_exported(project, alias)
            edits = [edit for call in calls if call for edit in call.edits or ()]
            repair = _Repair(alias, entries[0], edits) if is_fixed else _Repair(alias, entry)
        elif entry.change.new is None or ("." in entry.change.new and entry.change.new.startswith("(")):
            repair = _Repair(alias, entry)
        else:
            repair = _Repair(alias, entry, [edit for it in reads for edit in _old_defaults(it, entry)])
        if repair.edits is None:
            yield from _diagnoses(project, [repair], [])
        else:
            groups.setdefault((parent(alias), not entry.unsafe_reason(project)), {})[alias] = repair
    for (statement, _), repairs in groups.items():
        assert isinstance(statement, Import)
        targets = {
            alias: "" if it.entry.arguments else it.entry.change.new or "" for alias, it in repairs.items()
        }
        edits = [edit for repair in repairs.values() for edit in repair.edits or ()]
        yield from _diagnoses(project, list(repairs.values()), [*edits, rewrite_import(statement, targets)])


def _repair_use(project: Project, node: ast.expr, entries: list[Entry]) -> _Repair | None:
    """The repair for one read of a removed name. None if this call of it still works."""
    call, spelling = call_of(node), Spelling(project, node)
    for entry in entries:
        new, arguments = entry.change.new, _arguments(call, entry) if entry.arguments else {}
        if new is None or arguments is None:
            continue
        if isinstance(node, ast.Attribute) and "()." in entry.name:
            return _Repair(node, entry, [replace(node, node.value, ".", new.rpartition(".")[2])])
        try:
            edit = replace(call if call and entry.arguments else node, *spelling.code(new, arguments))
        except Unspellable:
            return _Repair(node, entry)
        return _Repair(node, entry, [edit, *spelling.imports, *_old_defaults(node, entry)], spelling.used)
    return None if _still_exists(entries[-1]) else _Repair(node, entries[-1])


def _still_exists(entry: Entry) -> bool:
    """Whether the function still exists and only some calls fail, as with `yaml.load(stream)`."""
    return bool(entry.arguments) and (entry.change.new or "").startswith(f"{entry.name}(")


def _arguments(call: ast.Call | None, entry: Entry) -> dict[str, ast.expr] | None:
    """A call's arguments by name, if it passes exactly those that the entry lists."""
    names = entry.arguments.split(", ")
    if call is None or is_spread(call) or len(call.args) + len(call.keywords) != len(names):
        return None
    found = {name: given for position, name in enumerate(names) if (given := argument(call, position, name))}
    return found if len(set(found.values())) == len(names) else None


def _old_defaults(node: ast.expr, entry: Entry) -> list[Edit]:
    call = call_of(node)
    if call is None or is_spread(call) or len(call.args) > 2:
        return []
    defaults = (it for it in entry.change.defaults if not argument(call, None, it.partition("=")[0]))
    return [AddArgument(call, (default,)) for default in defaults]


def _import_of(node: ast.expr) -> ast.alias | None:
    root = root_of(node)
    bindings = scopes.bindings(root) if isinstance(root, ast.Name) else []
    return bindings[0] if len(bindings) == 1 and isinstance(bindings[0], ast.alias) else None


def _is_left_unused(project: Project, alias: ast.alias, repairs: list[_Repair]) -> bool:
    """Whether the repairs replace every use of an import, so that it can be removed."""
    module, name = module_of(alias), scopes.bound_name(alias)
    is_replaced = all(it.edits and alias not in it.imports_used for it in repairs)
    is_whole = len(module.names[name]) == len(repairs) and "." not in alias.name and name != "torch"
    is_alone = len(getattr(parent(alias), "names", ())) == 1 and alias not in uses.imported(project, module)
    return is_replaced and is_whole and is_alone and not _is_exported(project, alias)


def _is_exported(project: Project, alias: ast.alias) -> bool:
    """Whether another file may take this imported name from this one."""
    module, name = module_of(alias), scopes.bound_name(alias)
    statements = (
        it for other in project.importers.get(module.path, ()) for it in other.nodes(ast.ImportFrom)
    )
    takers = (it for it in statements if any(taken.name in (name, "*") for taken in it.names))
    return (
        module.path.endswith("__init__.py")
        or any(module.path in project.loaded_by(statement) for statement in takers)
        or any(name in other.attributes for other in project.importers.get(module.path, ()))
    )


def _diagnoses(project: Project, repairs: list[_Repair], edits: list[Edit]) -> Iterator[Diagnosis]:
    """One diagnosis for each repair. They share one fix, made of `edits`."""
    shared = fix(*edits, safe=not any(repair.entry.unsafe_reason(project) for repair in repairs))
    for repair in repairs:
        entry = repair.entry
        new = (entry.change.new or "").replace("{", "").replace("}", "")
        old = f"{entry.name}({entry.arguments})" if _still_exists(entry) else entry.name
        if "()." in old:
            old, new = text(repair.place), new.rpartition(".")[2]
        fault = f"`{old}` fails since {entry.removed_in}"
        if repair.edits is None:
            yield Diagnosis(repair.place, f"{fault}; {entry.change.advice or f'write `{new}`'}")
        else:
            yield Diagnosis(
                repair.place, f"{fault}; the fix uses `{new}`{entry.unsafe_reason(project)}", shared
            )


RULE = Rule(
    name="removed-name",
    group="legacy",
    title="Replace names that libraries have removed",
    finds="""Imports and uses of what torch, torchvision, NumPy, PyYAML, Pillow, SciPy, scikit-image,
        scikit-learn, matplotlib, transformers and the standard library have removed, such as `np.int`,
        `collections.Iterable`, `transforms.Scale` and `yaml.load` without a loader. A name is left alone if
        the installed release still has it, or if the code tests the release or catches the error.""",
    why="""Today's releases of these libraries lack the names, so the code fails when it reaches one.""",
    error="""AttributeError: module 'numpy' has no attribute 'int'.
        ImportError: cannot import name 'Iterable' from 'collections'
        TypeError: load() missing 1 required positional argument: 'Loader'""",
    remedy="""The fix writes an equivalent replacement, if possible one that old releases have too. It is
        unsafe if the replacement computes something else, like torch's `AdamW` in place of the one from
        transformers. It is also unsafe if it needs a recent release and the library is not installed. Where
        there is no replacement, the finding says what to write.""",
    example=Example(
        """
        import fractions
        from collections import Iterable, OrderedDict

        import numpy as np

        best, step = np.Inf, fractions.gcd(np.int(4.5), 6)
        """,
        """
        import math
        from collections import OrderedDict
        from collections.abc import Iterable

        import numpy as np

        best, step = np.inf, math.gcd(int(4.5), 6)
        """,
    ),
    find=find,
)
