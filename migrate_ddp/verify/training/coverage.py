"""Finds the converted statements that no run of the branch reached, and what kept them from running."""

import ast
import json
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import basename

from codemods.analysis.inference.project import SUPPORT_FILE
from migrate_ddp.results import Evidence, LinesNotRun, Training
from migrate_ddp.verify.line_numbers import shared_lines
from migrate_ddp.verify.rule_commits import rules_behind
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.wording import count, some

NAME = "converted lines"
NOT_REACHED = "beyond the point that the run reached"
_VARIABLE = "MIGRATE_DDP_COVERAGE"
_MOST_GAPS = 4
_LONGEST_CODE = 60


@dataclass(frozen=True)
class _Block:
    """A body of statements. `owner` is the statement that it belongs to, and `first` its first."""

    owner: ast.stmt
    first: ast.stmt
    condition: str
    """When it runs, such as "only if `args.resume`"."""


@dataclass(frozen=True)
class _Statement:
    path: str
    line: int
    node: ast.stmt
    blocks: tuple[_Block, ...]
    """Those around it, the outermost first."""


class Coverage:
    def __init__(self, sandbox: Sandbox, base: str, commit: str) -> None:
        self._sandbox, self._commit = sandbox, commit
        self._statements = list(_converted(sandbox, base, commit))
        self._folder = Path(tempfile.mkdtemp(dir=sandbox.scratch))
        self._numbers: dict[ast.stmt, int] = {}

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Every run of the commit counts while this lasts."""
        places: dict[str, dict[str, int]] = {}
        for it in self._statements:
            file = places.setdefault(str(self._sandbox.copy.project / it.path), {})
            for node in (it.node, *(node for block in it.blocks for node in (block.owner, block.first))):
                number = self._numbers.setdefault(node, len(self._numbers))
                file[f"{node.lineno}:{node.col_offset}"] = number
        (reached := self._folder / "reached").touch()
        request = {"commit": self._commit, "statements": places, "reached": str(reached)}
        (self._folder / "request").write_text(json.dumps(request))
        self._sandbox.variables[_VARIABLE] = str(self._folder / "request")
        try:
            yield
        finally:
            del self._sandbox.variables[_VARIABLE]

    def added_to(self, training: Training, imported: Collection[str]) -> Training:
        """Files that the training never imported are left out, since the report names them as a whole."""
        numbers = set(map(int, (self._folder / "reached").read_text().split()))
        reached = {node for node, number in self._numbers.items() if number in numbers}
        statements = [it for it in self._statements if it.path in imported]
        missed: dict[tuple[str, str], list[int]] = {}
        for it in statements:
            if it.node not in reached:
                missed.setdefault((it.path, _reason(it, reached)), []).append(it.line)
        groups = (LinesNotRun(path, tuple(lines), reason) for (path, reason), lines in missed.items())
        return replace(training, converted_lines=len(statements), lines_not_run=tuple(groups))


def evidence(training: Training | None) -> list[Evidence]:
    """Apart from the training's own evidence: a line that never ran is no doubt about those that did."""
    if not (training and (groups := training.lines_not_run)):
        return []
    missed = sum(len(it.lines) for it in groups)
    summary = f"{missed} of the {training.converted_lines} that {training.script} uses never ran."
    # An error handler cannot be made to run, so it is of least use to the reader.
    groups = tuple(sorted(groups, key=lambda it: it.reason.startswith("only in `except")))
    gaps = [f"{it.path}:{some(list(map(str, it.lines)))}: {it.reason}." for it in groups[:_MOST_GAPS]]
    if more := sum(len(it.lines) for it in groups[_MOST_GAPS:]):
        gaps.append(f"And {count(more, 'more line')}, which report.html lists with the training.")
    return [Evidence(NAME, "partly verified", summary, tuple(gaps))]


def _reason(statement: _Statement, reached: Collection[ast.stmt]) -> str:
    for block in statement.blocks:
        if block.first not in reached:
            return block.condition if block.owner in reached else NOT_REACHED
    return NOT_REACHED


def _converted(sandbox: Sandbox, base: str, commit: str) -> Iterator[_Statement]:
    """The statements that differ from the original with its legacy and replication fixes."""
    repository = sandbox.repository
    first = next(
        (it for it, rule in rules_behind(repository, base, commit).items() if rule.group == "ddp"), ""
    )
    before = repository.commit_of(f"{first}^") if first else base
    old, new, committed = (
        repository.sources(it).files for it in (sandbox.patched(before), sandbox.patched(commit), commit)
    )
    for path, content in new.items():
        if not path.endswith(".py") or basename(path) == SUPPORT_FILE or content == old.get(path):
            continue
        lines = _stripped(content)
        unchanged = shared_lines(lines, _stripped(old.get(path, b"")))
        on_branch = shared_lines(lines, _stripped(committed.get(path, b"")))
        with suppress(SyntaxError, ValueError):
            for node, blocks in _walk(ast.parse(content).body, ()):
                if any(index not in unchanged for index in _own_lines(node, lines)):
                    yield _Statement(path, on_branch.get(node.lineno - 1, node.lineno - 1) + 1, node, blocks)


def _stripped(content: bytes) -> list[bytes]:
    """A line that was only indented is not converted."""
    return [line.strip() for line in content.splitlines()]


def _own_lines(node: ast.stmt, lines: Sequence[bytes]) -> list[int]:
    """The indices of a statement's lines of code, without those of its bodies."""
    end = next((max(node.lineno, body[0].lineno - 1) for body, _ in _bodies(node)), node.end_lineno or 0)
    return [index for index in range(node.lineno - 1, end) if lines[index][:1] not in (b"", b"#")]


def _walk(
    body: Sequence[ast.stmt], blocks: tuple[_Block, ...]
) -> Iterator[tuple[ast.stmt, tuple[_Block, ...]]]:
    for node in filter(_is_code, body):
        if _is_import(node) or isinstance(node, ast.Pass):
            continue
        yield node, blocks
        for inner, condition in _bodies(node):
            if first := next(filter(_is_code, inner), None):
                yield from _walk(inner, (*blocks, _Block(node, first, condition)))


def _is_import(node: ast.stmt) -> bool:
    """Also the `if not __package__:` by which a script finds the support file."""
    finds_support = isinstance(node, ast.If) and ast.unparse(node.test) == "not __package__"
    return finds_support or isinstance(node, ast.Import | ast.ImportFrom)


def _is_code(node: ast.stmt) -> bool:
    """Not so for a docstring, before which nothing may be put."""
    return not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _bodies(node: ast.stmt) -> list[tuple[list[ast.stmt], str]]:
    """Each body of a statement, and when it runs."""
    found: list[tuple[list[ast.stmt], str]]
    match node:
        case ast.If(test) | ast.While(test):
            found = [(node.body, f"only if {_code(test)}"), (node.orelse, f"only if {_code(test)} is false")]
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            found = [(node.body, f"in `{name}()`, which was not called")]
        case ast.For():
            found = [(node.body, f"in the loop over {_code(node.iter)}, which was empty")]
            found.append((node.orelse, NOT_REACHED))
        case ast.Match():
            found = [(it.body, f"only in the case {_code(it.pattern)}") for it in node.cases]
        case _:
            found = [(getattr(node, name, []), NOT_REACHED) for name in ("body", "orelse", "finalbody")]
            for handler in getattr(node, "handlers", ()):
                kind = f" {ast.unparse(handler.type)}" if handler.type else ""
                found.append((handler.body, f"only in `except{kind}`"))
    return [(body, condition) for body, condition in found if body]


def _code(node: ast.AST) -> str:
    text = ast.unparse(node)
    return f"`{text if len(text) <= _LONGEST_CODE else text[:_LONGEST_CODE] + '...'}`"
