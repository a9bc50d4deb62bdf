"""Where a script joins the job: before anything that it, or a file that it imports, does."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis import scopes
from codemods.analysis.loading import past_path_changes
from codemods.analysis.project import Project
from codemods.analysis.source import Module, per_file
from codemods.analysis.syntax import (
    Callable,
    ancestors,
    first_statement,
    function_of,
    is_main_guard,
    module_of,
    within,
)
from codemods.editing.edits import Code, Insert, Support
from codemods.rules.ddp.changes import Change
from codemods.rules.ddp.scripts.entry_points import EntryPoint

# Calls that use no GPU, random number or stream, and write nothing.
_INERT = re.compile(
    r"""(os\.path|sys\.path|os\.environ|pathlib|re|collections|typing|enum|math|functools|itertools|warnings
    |dataclasses|argparse|operator|string|easydict|yacs|torchvision\.transforms|numpy(?!\.(random|save)))\b
    |(logging\.getLogger|matplotlib\.use|matplotlib\.pyplot\.switch_backend|os\.getcwd|os\.getenv|torch\.device
    |dict|list|tuple|set|frozenset|sorted|range|len|int|float|str|zip|enumerate|map|filter|min|max|sum|object
    |isinstance|hasattr|getattr|callable|type|property|torch\.no_grad|torch\.tensor|torch\.FloatTensor)$""",
    re.VERBOSE,
)
_INERT_METHODS = ("startswith", "endswith", "islower", "lower", "join", "format", "split", "items", "keys")


def setup_edits(
    project: Project, entry: EntryPoint, changes: list[Change], share_hashes: bool
) -> list[Insert]:
    script = entry.script
    at_import = [change.node for change in changes if _runs_at_import(change.node)]
    active = {module_of(node) for node in at_import}
    active |= {
        module
        for module in entry.reach.modules[1:]
        if not _only_sets_path(module) and any(_activity(project, module))
    }
    early = [node for node in (*at_import, *_activity(project, script)) if module_of(node) is script]
    early += [it for it in script.imports if _runs_at_import(it) and _loads(project, it, active - {script})]

    def code(*name: str) -> Code:
        setup: Code = (Support("setup"), "(", *name, ")")
        return (Support("share_hash_seed"), "(", *name, ")\n", *setup) if share_hashes else setup

    found = [Insert(first, code()) for command in entry.commands if (first := first_statement(command))]
    body = script.tree.body
    guard = next((node for node in body if isinstance(node, ast.If) and is_main_guard(node)), None)
    if early:
        first_active = min(body.index(_top_statement(node)) for node in early)
        is_imported = guard or entry.commands or script.path in project.importers
        imports = [node for node in body[:first_active] if isinstance(node, ast.Import | ast.ImportFrom)]
        call = code("__name__") if is_imported else code()
        # The support file is imported after the last import that precedes this, so it must come first.
        place = past_path_changes(imports[-1]) if imports else body[first_active]
        found.append(Insert(place, call, after=bool(imports)))
    elif guard and not (entry.commands and len(guard.body) == 1):
        found.append(Insert(guard.body[0], code()))
    return found


def _only_sets_path(module: Module) -> bool:
    """As an `_init_paths.py` does, which may be what makes the support file visible."""
    imported = {getattr(it, "module", None) or alias.name for it in module.imports for alias in it.names}
    is_quiet = "sys.path" in module.text and not module.calls("print", "open")
    return is_quiet and imported <= {"__future__", "sys", "os", "os.path", "pathlib"}


def _top_statement(node: ast.AST) -> ast.stmt:
    top = [node, *ancestors(node)][-2]
    assert isinstance(top, ast.stmt)
    return top


def _runs_at_import(node: ast.AST) -> bool:
    scope = scopes.scope_of(node)
    if any(isinstance(outer, Callable) for outer in (scope, *ancestors(scope))):
        return False
    return not any(map(is_main_guard, ancestors(node))) and not _is_base_class(node)


def _is_base_class(node: ast.AST) -> bool:
    return isinstance(next(ancestors(node)), ast.ClassDef)


def _activity(project: Project, module: Module) -> Iterator[ast.Call]:
    """The calls that importing a file makes, other than those known to be inert."""
    for call in _calls_at_import(module):
        names = project.names(call.func)
        if not (all(map(_INERT.match, names)) if names else getattr(call.func, "attr", "") in _INERT_METHODS):
            yield call


@per_file
def _calls_at_import(module: Module) -> list[ast.Call]:
    return list(_top_level_calls(module.tree.body))


def _top_level_calls(body: list[ast.stmt]) -> Iterator[ast.Call]:
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from _top_level_calls(statement.body)
        elif isinstance(statement, ast.FunctionDef):
            defaults = [*statement.args.defaults, *filter(None, statement.args.kw_defaults)]
            defaults = [default for default in defaults if not isinstance(default, ast.Constant)]
            yield from (call for default in defaults for call in within(default, ast.Call))
        elif not isinstance(statement, ast.Import | ast.ImportFrom) and not is_main_guard(statement):
            yield from (call for call in within(statement, ast.Call) if not function_of(call))


def _loads(project: Project, statement: ast.Import | ast.ImportFrom, wanted: set[Module]) -> bool:
    """Whether an import runs any of these files, at any depth."""
    queue = project.loaded_by(statement)
    for path in queue:
        if module := project.module(path):
            if module in wanted:
                return True
            queue += [other for other in project.imported_by(module) if other not in queue]
    return False
