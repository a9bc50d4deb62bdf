"""Where a script calls `setup()`: after its imports, unless one of them runs code that needs it first.

import data      # moves tensors to a GPU as it is imported, so `setup()` goes above
import models
"""

import ast
import re
from collections.abc import Collection, Iterator
from itertools import islice, takewhile

from codemods.analysis.inference.import_paths import past_path_changes
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import (
    Callable,
    Def,
    Loop,
    ancestors,
    block_of,
    first_statement,
    function_of,
    is_main_guard,
    keyword,
    last_name,
    module_of,
    parent,
    start,
    statement_of,
    text,
    top_statement,
    within,
)
from codemods.editing.edits import Code, Insert, Support
from codemods.rules.ddp.edits.changes import Change, has_earlier_support
from codemods.rules.ddp.scripts.entry_points import EntryPoint

# Calls that use no GPU, random number or stream, and write nothing.
_INERT = re.compile(
    r"""(os\.path|sys\.path|os\.environ|pathlib|re|collections|typing|enum|math|functools|itertools|warnings
    |dataclasses|argparse|operator|string|easydict|yacs|torchvision\.transforms|numpy(?!\.(random|save)))\b
    |(logging\.getLogger|matplotlib\.use|matplotlib\.pyplot\.switch_backend|os\.getcwd|os\.getenv|torch\.device
    |dict|list|tuple|set|frozenset|sorted|range|len|int|float|str|zip|enumerate|map|filter|min|max|sum|object
    |torch\.serialization\.add_safe_globals|ddp_support\.numpy_types
    |isinstance|hasattr|getattr|callable|type|property|torch\.no_grad|torch\.tensor|torch\.FloatTensor)$""",
    re.VERBOSE,
)
_INERT_METHODS = ("startswith", "endswith", "islower", "lower", "join", "format", "split", "items", "keys")
# Calls that use a GPU, draw random numbers as a new layer does, or open a log. A write has its own edit.
_NEEDS_JOB = re.compile(
    r"""torch\.cuda\.(?!amp)|(numpy\.)?random\.|torch\.(rand|normal|bernoulli|multinomial|hub\.load)
    |torch\.nn\.(init\.|.*(Linear|Conv|Embedding|RNN|LSTM|GRU|Attention|Transformer))
    |(torchvision\.models|timm\.create_model|tqdm|loguru|coloredlogs)\b|ddp_support\.[a-z]
    |logging\..*(Handler|Config)$""",
    re.VERBOSE,
)
_METHODS_NEEDING_JOB = words(
    """cuda to pin_memory from_pretrained print pprint input write debug info warn warning error critical
    uniform_ normal_ random_"""
)
_QUERY = re.compile(r"is_\w*(available|supported)|device_count|get_device_\w+|get_arch_list")
# Changes to the path or the environment, and the packages that must be imported before torch.
_PREPARES = re.compile(
    r"""sys\.path|site\.addsitedir|os\.environ(\[.*\]\s*=[^=]|\.(setdefault|update))|os\.putenv
    |(import|from)\ (__future__|isaacgym|comet_ml|setGPU|unsloth|gevent|eventlet|open3d)\b""",
    re.VERBOSE,
)
_LONGEST_GAP = 20
"""The most lines between two imports that still belong together."""


def setup_edits(
    project: Project, entry: EntryPoint, changes: list[Change], share_hashes: bool, header: Code = ()
) -> list[Insert]:
    script, body = entry.script, entry.script.tree.body
    edited = {_runner(change.node) for change in changes}
    active = {
        module
        for module in entry.reach.modules[1:]
        if module.tree in edited
        or any(_needs_job(project, it, edited) for it in _non_inert_calls(project, module))
    }
    needs = [it.node for it in changes if _runner(it.node) is script.tree]
    needs += [it for it in script.imports if _runner(it) is script.tree and _loads(project, it, active)]
    # Below the imports, setup() goes before any call that is not known to be inert.
    end = _end_of_imports(script)
    calls = (
        it for it in _non_inert_calls(project, script) if it.lineno > end or _needs_job(project, it, edited)
    )
    needs += islice(calls, 1)
    needs += script.attributes.get("automain", ())

    def code(*name: str) -> Code:
        setup: Code = (Support("setup"), "(", *name, ")")
        line_break = "\n    " if header else "\n"
        sharing: Code = (Support("share_hash_seed"), "(", *name, ")", line_break) if share_hashes else ()
        return (*header, line_break * bool(header), *sharing, *setup)

    found = [Insert(top, code()) for command in entry.commands if (top := first_statement(command))]
    guard = next((node for node in body if isinstance(node, ast.If) and is_main_guard(node)), None)
    if needs:
        is_imported = guard or entry.commands or script.path in project.importers
        call = code("__name__") if is_imported else code()
        found.append(_before(project, min(map(top_statement, needs), key=start), call))
    elif guard and not (entry.commands and len(guard.body) == 1):
        found.append(Insert(guard.body[0], code()))
    elif not entry.commands:
        found.append(_before(project, body[-1], code()))
    return found


def _before(project: Project, need: ast.stmt, call: Code) -> Insert:
    """Inserts `call` as its own paragraph above `need`: below the imports, or else as early as it can."""
    script = module_of(need)
    earlier = script.tree.body[: script.tree.body.index(need)]
    imports = list(filter(_is_import, earlier))
    later = [it for it in script.tree.body if need.lineno <= it.lineno <= _end_of_imports(script)]
    above = [it for it in earlier if _configures_cuda(it) or (later and _goes_first(project, it))]
    # Code may stand between the imports. If most of them come before it, setup() goes after those.
    if not later or (not _is_import(need) and len(imports) > sum(map(_is_import, later))):
        above += map(past_path_changes, imports)
    if earlier and ast.get_docstring(script.tree) is not None:
        above.append(earlier[0])
    if not above:
        return Insert(script.tree.body[0], ("\n", *call, "\n"))
    last = max(above, key=start)
    is_followed = bool(script.text[script.line_starts[last.end_lineno or 0] :].partition("\n")[0].strip())
    return Insert(last, ("\n", *call, "\n" * is_followed), after=True)


def _is_import(statement: ast.stmt) -> bool:
    """Whether a statement is an import, or a `try` or an `if` that chooses between imports."""
    if isinstance(statement, ast.Try | ast.If):
        return not is_main_guard(statement) and _is_import(statement.body[0])
    return isinstance(statement, ast.Import | ast.ImportFrom)


@per_file
def _end_of_imports(script: Module) -> int:
    """The last line of the imports at the head of a file. Later ones are among its code."""
    head = takewhile(lambda it: not isinstance(it, Def | ast.ClassDef | Loop), script.tree.body)
    last = 0
    for statement in filter(_is_import, head):
        if last and statement.lineno - last > _LONGEST_GAP:
            break
        last = statement.end_lineno or last
    return last


def _configures_cuda(statement: ast.stmt) -> bool:
    """Whether a statement sets a variable that CUDA reads as it starts, which it does in `setup()`."""
    is_setting = isinstance(statement, ast.Assign | ast.Expr) and text(statement).startswith("os.")
    return is_setting and bool(re.search("CUDA_|CUBLAS_|CUDNN_|NCCL_", text(statement)))


def _goes_first(project: Project, statement: ast.stmt) -> bool:
    """Whether a statement must run before the support file, and with it torch, is imported."""
    if isinstance(statement, Def | ast.ClassDef):
        return False
    imports: list[ast.Import | ast.ImportFrom] = [*within(statement, ast.Import)]
    imports += within(statement, ast.ImportFrom)
    loaded = (project.module(path) for it in imports for path in project.loaded_by(it))
    # An `_init_paths.py` may be what makes the support file visible.
    helpers = (it for it in loaded if it and not re.search(r"^(from|import) torch", it.text, re.M))
    theirs = (it for helper in helpers for it in helper.tree.body if _can_prepare(helper, it))
    return any(_PREPARES.search(text(it)) for it in (statement, *theirs))


def _can_prepare(helper: Module, statement: ast.stmt) -> bool:
    if isinstance(statement, Def):
        return any(call in _calls_at_import(helper) for call in helper.calls(statement.name))
    return not isinstance(statement, ast.ClassDef | ast.ImportFrom) and not is_main_guard(statement)


def _runner(node: ast.AST) -> ast.AST | None:
    """The function that runs a node, or the file's tree if importing it does."""
    scope = scopes.scope_of(node)
    if function := next((it for it in (scope, *ancestors(scope)) if isinstance(it, Callable)), None):
        return function
    is_deferred = any(map(is_main_guard, ancestors(node))) or _is_base_class(node)
    return None if is_deferred else module_of(node).tree


def _needs_job(project: Project, call: ast.Call, edited: Collection[ast.AST | None]) -> bool:
    """Whether a call, or a function that it runs, uses a GPU, random numbers, the output or a helper."""
    functions = project.calls.reach(target.node for target in project.calls.targets(call))
    if not functions.isdisjoint(edited):
        return True
    inner = (it for function in functions for it in within(function, ast.Call))
    return any(_call_needs_job(project, it) for it in (call, *inner))


def _call_needs_job(project: Project, call: ast.Call) -> bool:
    name, names = last_name(call.func), project.names(call.func)
    if isinstance(block_of(statement_of(call))[-1], ast.Raise):  # the script ends there
        return False
    if name in _METHODS_NEEDING_JOB or "seed" in name or keyword(call, "device"):
        return True
    if _QUERY.fullmatch(name) or (name == "current_device" and isinstance(parent(call), ast.Expr)):
        # Where setup() hides the other GPUs, torch must not have counted them yet.
        return project.fact(has_earlier_support)
    return any(map(_NEEDS_JOB.match, names))


def _is_base_class(node: ast.AST) -> bool:
    return isinstance(next(ancestors(node)), ast.ClassDef)


def _non_inert_calls(project: Project, module: Module) -> Iterator[ast.Call]:
    """The calls that importing a file makes, other than those known to be inert."""
    for call in _calls_at_import(module):
        names = project.names(call.func)
        is_inert = all(map(_INERT.match, names)) if names else last_name(call.func) in _INERT_METHODS
        if not is_inert or keyword(call, "device"):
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
    return not wanted.isdisjoint(project.loaded_from(map(project.module, project.loaded_by(statement))))
