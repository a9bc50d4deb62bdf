import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import ASYNC_ARGUMENT, MASKED_ASYNC
from codemods.analysis.source.syntax import last_name, parent
from codemods.editing.edits import Splice, fix
from codemods.rules.base import Diagnosis, Example, Rule

_TRANSFERS = ("cuda", "to", "copy_", "type")


def find(project: Project) -> Iterator[Diagnosis]:
    for module in project.modules:
        for word in module.keywords(MASKED_ASYNC) if module.is_masked else ():
            first, call = module.span(word)[0], parent(word)
            if not (written := ASYNC_ARGUMENT.match(module.text, first)):
                continue
            message = "`async` is a keyword since Python 3.7, so this file does not compile"
            if isinstance(call, ast.Call) and last_name(call.func) in _TRANSFERS:
                edit = Splice(module, first, written.end(), "non_blocking")
                yield Diagnosis(word, f"{message}; the fix uses its new name, `non_blocking`", fix(edit))
            else:
                yield Diagnosis(
                    word, f"{message}; rename the argument here and in the function that takes it"
                )


RULE = Rule(
    name="async-keyword",
    group="legacy",
    title="Rename async= to non_blocking=",
    finds="The argument `async=`, as in `target.cuda(async=True)`.",
    why="""`async` is a keyword since Python 3.7, so a file that passes it as an argument does not
        compile.""",
    error="SyntaxError: invalid syntax",
    remedy="""torch calls the argument `non_blocking` since 0.4. Calls to other functions are only
        reported.""",
    example=Example(
        """
        def prepare(target):
            return target.cuda(async=True)
        """,
        """
        def prepare(target):
            return target.cuda(non_blocking=True)
        """,
    ),
    find=find,
)
