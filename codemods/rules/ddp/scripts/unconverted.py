"""Reports each DataParallel that is neither converted nor refused with a script, and says why."""

import ast
import re
from collections.abc import Iterator, Sequence
from posixpath import basename

from codemods.analysis.inference.project import Project
from codemods.analysis.source.file_kinds import is_test
from codemods.analysis.source.notebook import Notebook
from codemods.analysis.source.syntax import module_of
from codemods.rules.base import Diagnosis, Rule
from codemods.rules.ddp.scripts.entry_points import EntryPoint, has_own_processes
from codemods.rules.ddp.scripts.wrapper_references import unclear_references, wrapper_references

_NO_SCRIPT = (
    "DataParallel is kept: no script in this project runs it, so nothing can start the ranks. "
    'Add the script that does, with an `if __name__ == "__main__":` block.'
)
_NO_SUFFIX = "DataParallel is kept: only files that end in `.py` are rewritten. Rename this script."
_UNCLEAR = (
    "This DataParallel is kept, because what is done with it cannot be followed. "
    "Call `nn.DataParallel(model)` directly where the model is wrapped."
)


def unconverted_wraps(project: Project, entries: Sequence[EntryPoint], rule: Rule) -> Iterator[Diagnosis]:
    run = {wrap for entry in entries for wrap in entry.wraps}
    unclear = unclear_references(project)
    for source in (it for path, it in project.sources.items() if "." not in basename(path)):
        yield from (
            Diagnosis((source, it.start()), _NO_SUFFIX)
            for it in re.finditer(r"(?<!Distributed)DataParallel\(", source.text)
        )
    for wrap in (*project.fact(wrapper_references), *unclear):
        if reason := _why_out_of_scope(project, wrap, rule):
            yield Diagnosis(wrap, f"DataParallel is left as it is: {reason}.", is_note=True)
        elif wrap in unclear:
            yield Diagnosis(wrap, _UNCLEAR)
        elif wrap not in run:
            has_script = bool(entries) or project.fact(has_own_processes)
            unused = "DataParallel is left as it is: no script runs this code."
            yield Diagnosis(wrap, unused, is_note=True) if has_script else Diagnosis(wrap, _NO_SCRIPT)


def _why_out_of_scope(project: Project, wrap: ast.expr, rule: Rule) -> str:
    module, only = module_of(wrap), project.options.only
    if any(name.startswith("ddp_support.") for name in project.names(wrap)):
        return ""
    if isinstance(module, Notebook):
        return "a notebook cannot be started by torchrun"
    if is_test(module):
        return "this is a test"
    if rule.is_silenced(module.line(wrap.lineno)):
        return "its line has the ignore comment"
    return "its file is excluded" if only is not None and module.path not in only else ""
