"""TensorFlow and Hugging Face datasets, which shuffle with a generator that `setup()` does not share.

load_dataset(name, streaming=True).shuffle(buffer_size=1000)
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import argument, is_spread, keyword, last_name, parent, text
from codemods.editing.edits import AddArgument, Support
from codemods.rules.ddp.edits.changes import Change, is_handled, passed_through

_FAULT = "each rank would shuffle this dataset in its own way"


def stream_changes(project: Project, module: Module) -> Iterator[Change]:
    calls = [
        *module.calls("shuffle"),
        *(it for it in module.calls("as_dataset") if keyword(it, "shuffle_files")),
    ]
    if not calls:
        return
    origins = {getattr(it, "module", None) or alias.name for it in module.imports for alias in it.names}
    packages = {origin.partition(".")[0] for origin in origins}
    for call in calls:
        names = project.names(call.func)
        is_other = any(not it.startswith(("tensorflow", "datasets.", "ddp_support.")) for it in names)
        if (
            is_other
            or project.calls.targets(call)
            or is_handled(project, call)
            or "random" in text(call.func)
        ):
            continue
        if isinstance(parent(call), ast.Expr):  # both libraries return a new dataset
            continue
        if packages & {"tensorflow", "tensorflow_datasets"}:
            yield passed_through(call, "shared_stream", _FAULT)
        elif "datasets" in packages and (keyword(call, "buffer_size") or module.keywords("streaming")):
            is_seeded = argument(call, 0, "seed") or keyword(call, "generator") or is_spread(call)
            if last_name(call.func) == "shuffle" and not is_seeded:
                yield Change(call, _FAULT, (AddArgument(call, ("seed=", Support("fresh_seed"), "()")),))
