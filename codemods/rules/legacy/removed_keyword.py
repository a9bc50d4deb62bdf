import ast
from collections.abc import Iterator
from functools import cache

from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import keyword, module_of, text
from codemods.editing.edits import Fix, Splice, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries import releases
from codemods.rules.legacy.libraries.entries import Entry, by_name
from codemods.rules.legacy.libraries.fallbacks import has_fallback
from codemods.rules.legacy.libraries.import_lines import item_span


def find(project: Project) -> Iterator[Diagnosis]:
    for function, removed in _keywords().items():
        for call in (call for module in project.mentioning(function) for call in module.calls(function)):
            words = (word for word in call.keywords if word.arg in removed)
            entries = {word: entry for word in words if (entry := _entry(project, call, word))}
            removals = _removals(call, [word for word, entry in entries.items() if entry.change.new == ""])
            yield from (_diagnosis(project, call, word, entry, removals) for word, entry in entries.items())


@cache
def _keywords() -> dict[str, set[str]]:
    """The removed keywords, by the last part of their function's name."""
    found: dict[str, set[str]] = {}
    for name, entries in by_name(True).items():
        found.setdefault(name.rpartition(".")[2], set()).update(
            it.arguments.partition("=")[0] for it in entries
        )
    return found


def _entry(project: Project, call: ast.Call, word: ast.keyword) -> Entry | None:
    entries = {
        it.arguments: it for name in sorted(project.names(call.func)) for it in by_name(True).get(name, ())
    }
    entry = entries.get(f"{word.arg}={text(word.value)}") or entries.get(f"{word.arg}=")
    return entry if entry and releases.is_reached(project, entry.release) and not has_fallback(call) else None


def _removals(call: ast.Call, dropped: list[ast.keyword]) -> dict[ast.keyword, Fix]:
    """Neighbours are removed by one edit, since two edits would both take the comma between them."""
    module, runs = module_of(call), list[list[ast.keyword]]()
    for word in dropped:
        gap = module.text[module.span(runs[-1][-1])[1] : module.span(word)[0]] if runs else ""
        if gap.strip() == ",":
            runs[-1].append(word)
        else:
            runs.append([word])
    found: dict[ast.keyword, Fix] = {}
    for run in runs:
        span = item_span(module.text, module.span(run[0])[0], module.span(run[-1])[1])
        found |= dict.fromkeys(run, fix(Splice(module, *span, "")))
    return found


def _diagnosis(
    project: Project, call: ast.Call, word: ast.keyword, entry: Entry, removals: dict[ast.keyword, Fix]
) -> Diagnosis:
    module, new = module_of(call), entry.change.new
    first, last = module.span(word)
    fault = f"`{text(call.func)}` takes no `{word.arg}` since {entry.removed_in}"
    if new is None or keyword(call, new.partition("=")[0]):
        return Diagnosis(word, f"{fault}; {entry.change.advice or 'remove it'}")
    if not new:
        return Diagnosis(word, f"{fault}; the fix removes it", removals[word])
    if new.endswith("="):
        edit, remedy = Splice(module, first, first + len(word.arg or ""), new[:-1]), f"passes `{new[:-1]}`"
    else:
        edit, remedy = Splice(module, first, last, new), f"passes `{new}`"
    unsafe_reason = entry.unsafe_reason(project)
    return Diagnosis(word, f"{fault}; the fix {remedy}{unsafe_reason}", fix(edit, safe=not unsafe_reason))


RULE = Rule(
    name="removed-keyword",
    group="legacy",
    title="Rename or drop arguments that libraries have removed",
    finds="""Keyword arguments that a library's function no longer takes, such as `range` of `make_grid`,
        `verbose` of a learning rate scheduler and `multichannel` in scikit-image. An argument is left alone
        if the installed release still takes it, or if the code tests the release or catches the error.""",
    why="Today's releases of these libraries reject the arguments, or ignore them.",
    error="TypeError: make_grid() got an unexpected keyword argument 'range'",
    remedy="""The fix uses the new name, or drops an argument that does not affect results. It is unsafe if
        the new name needs a recent release and the library is not installed, so that its release is
        unknown.""",
    example=Example(
        """
        from torchvision.utils import make_grid

        def preview(images):
            return make_grid(images, normalize=True, range=(-1, 1))
        """,
        """
        from torchvision.utils import make_grid

        def preview(images):
            return make_grid(images, normalize=True, value_range=(-1, 1))
        """,
    ),
    find=find,
)
