"""Applies tree edits to a file, handing LibCST only the statements that change.

LibCST costs some twenty times `ast.parse`, and the rest of the file stays the same to the byte.
"""

import ast
import re
from collections.abc import Mapping, Sequence

from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import block_of, parent, statement_of
from codemods.editing.edits import Enclose, Imported, Support, TreeEdit
from codemods.editing.transformer import transform

_CONTINUED = re.compile(r"[:;]\s*\\\s*$")


def edited(module: Module, edits: Sequence[TreeEdit], names: Mapping[Support | Imported, str]) -> str:
    """The text of a module after the edits. `names` says how the file spells what they import."""
    ranges = [_lines(module, edit) for edit in edits]
    merged: list[list[int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1]:
            merged[-1][1] = max(last, merged[-1][1])
        else:
            merged.append([first, last])
    text, indent = module.text, _indent_unit(module)
    for first, last in reversed(merged):
        own = [edit for edit, (line, _) in zip(edits, ranges, strict=True) if first <= line <= last]
        start, end = module.line_starts[first - 1], module.line_starts[last]
        text = text[:start] + transform(module, first, text[start:end], own, names, indent) + text[end:]
    return text


def _lines(module: Module, edit: TreeEdit) -> tuple[int, int]:
    """The fewest whole lines around an edit that parse on their own."""
    first = statement_of(edit.node)
    last = edit.last if isinstance(edit, Enclose) else first
    removes = getattr(edit, "code", None) == ()  # LibCST needs the whole block, to add `pass` if it empties
    if removes and not isinstance(parent(first), ast.Module):
        first = last = statement_of(parent(first))
    while not _starts_line(module, first):
        block = block_of(first)
        if first is block[0]:
            first = last = statement_of(parent(first))
        else:
            first = block[block.index(first) - 1]
    block = block_of(last)
    for following in block[block.index(last) + 1 :]:
        if _starts_line(module, following):
            break
        last = following
    decorators: list[ast.expr] = getattr(first, "decorator_list", [])
    return min([first.lineno, *(node.lineno for node in decorators)]), last.end_lineno or last.lineno


def _starts_line(module: Module, statement: ast.stmt) -> bool:
    line = module.line(statement.lineno)
    if line.encode()[: statement.col_offset].strip() or re.match(r"\s*elif\b", line):
        return False
    return statement is module.tree.body[0] or not _CONTINUED.search(module.line(statement.lineno - 1))


def _indent_unit(module: Module) -> str:
    bodies = (statement.body[0] for statement in module.tree.body if hasattr(statement, "body"))
    indents = (
        module.line(first.lineno)[: first.col_offset] for first in bodies if _starts_line(module, first)
    )
    return next(indents, "    ").rpartition("\f")[2]
