"""Carries out edits, which point at `ast` nodes, on the LibCST tree of a few lines."""

import ast
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import inside, start, text
from codemods.editing import arguments
from codemods.editing.alignment import realigned
from codemods.editing.edits import (
    AddArgument,
    Code,
    Decorate,
    Enclose,
    Imported,
    Insert,
    RemoveArgument,
    Replace,
    Support,
    TreeEdit,
)

_PLACEHOLDER = "__migrate_ddp_part_"
_NEEDS_NO_PARENTHESES = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.BaseString)


class EditError(Exception):
    """An edit could not be carried out."""


def transform(
    module: Module,
    first_line: int,
    lines: str,
    edits: Sequence[TreeEdit],
    names: Mapping[Support | Imported, str],
    indent: str,
) -> str:
    newline = re.search(r"\r\n?|\n", lines) or re.search(r"\r\n?|\n", module.text)
    # LibCST would drop a form feed, or take it for indentation.
    page_break = lines[: lines.rfind("\f", 0, len(lines) - len(lines.lstrip())) + 1]
    lines = lines.removeprefix(page_break)
    header = f"if 1:{newline[0] if newline else chr(10)}" if lines[0] in " \t" else ""
    first = module.line_starts[first_line - 1] + len(page_break)
    line_starts = [first] * (1 + bool(header)) + module.line_starts[first_line:]
    try:
        wrapper = MetadataWrapper(cst.parse_module(header + lines), unsafe_skip_copy=True)
        editor = _Editor(module, edits, names, indent, line_starts)
        result = wrapper.visit(editor)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise EditError(f"LibCST cannot edit line {first_line}: {str(error).splitlines()[0]}") from error
    except RecursionError as error:
        raise EditError(f"line {first_line} is nested too deeply") from error
    if editor.pending:
        raise EditError(f"line {editor.pending[0].node.lineno} could not be located")
    if not header and newline and not re.search(r"[\r\n]", lines):  # a last line with no line end
        result = result.with_changes(default_newline=newline[0])
    if not (result.body or result.header or result.footer):  # LibCST would write an empty line
        return page_break
    result = result.with_changes(has_trailing_newline=lines.endswith(("\r", "\n")))
    return page_break + realigned(lines, result.code.removeprefix(header))


def _comments(node: cst.CSTNode) -> Counter[str]:
    return (
        Counter([node.value])
        if isinstance(node, cst.Comment)
        else sum(map(_comments, node.children), Counter())
    )


class _Filler(cst.CSTTransformer):
    """Puts the user's expressions into new code, and gives its blocks the file's indentation."""

    def __init__(self, parts: Mapping[str, cst.BaseExpression], indent: str) -> None:
        self._parts, self._indent = parts, indent

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
        part = self._parts.get(updated_node.value)
        if part is None:
            return updated_node
        bare = isinstance(part, cst.Tuple | cst.GeneratorExp | cst.Yield | cst.NamedExpr)
        return _parenthesized(part) if bare or updated_node.lpar else part

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.Attribute:
        value = updated_node.value
        if isinstance(value, _NEEDS_NO_PARENTHESES):
            return updated_node
        return updated_node.with_changes(value=_parenthesized(value))

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        return updated_node.with_changes(indent=self._indent)


def _parenthesized(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


class _Editor(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(
        self,
        module: Module,
        edits: Sequence[TreeEdit],
        names: Mapping[Support | Imported, str],
        indent: str,
        line_starts: Sequence[int],
    ) -> None:
        super().__init__()
        self.pending = list(edits)
        self._module, self._names, self._indent, self._line_starts = module, names, indent, line_starts
        self._edits: dict[Hashable, list[TreeEdit]] = {}
        for edit in edits:
            self._edits.setdefault(self._ast_key(edit.node), []).append(edit)
        self._done: dict[Hashable, cst.BaseExpression] = {}
        self._open: list[cst.CSTNode] = []
        self._displaced_comments: list[str] = []
        """Comments from inside code that was replaced. They go above the statement."""

    # The two trees are matched by position. `ast` counts a tuple's or generator's parentheses in.

    def _ast_key(self, node: ast.AST) -> Hashable:
        first, last = self._module.span(node)
        return (
            first
            if isinstance(node, ast.stmt)
            else (None if isinstance(node, ast.GeneratorExp) else first, last)
        )

    def _span(self, node: cst.CSTNode) -> tuple[int, int]:
        place = self.get_metadata(PositionProvider, node)
        first, last = (self._line_starts[end.line - 1] + end.column for end in (place.start, place.end))
        return first, last

    def _cst_key(self, node: cst.BaseExpression) -> Hashable:
        first, last = self._span(node)
        if isinstance(node, cst.Tuple | cst.GeneratorExp) and node.lpar:
            first, last = self._span(node.lpar[-1])[0], self._span(node.rpar[0])[1]
        elif isinstance(node, cst.GeneratorExp):
            last = self._span(self._open[-2])[1]  # its parentheses are those of the call
        return None if isinstance(node, cst.GeneratorExp) else first, last

    def _take(self, key: Hashable) -> list[TreeEdit]:
        edits = self._edits.pop(key, [])
        self.pending = [edit for edit in self.pending if edit not in edits] if edits else self.pending
        return edits

    def _parsed(self, code: Code, anchor: ast.AST, before: str = "", after: str = "") -> list[Any]:
        parts: dict[str, cst.BaseExpression] = {}
        pieces = []
        for part in code:
            if isinstance(part, ast.expr):
                name = f"{_PLACEHOLDER}{len(parts)}"
                done = self._done.get(self._ast_key(part)) if inside(part, anchor) else None
                parts[name] = done or cst.parse_expression(f"({text(part)})").with_changes(lpar=[], rpar=[])
                pieces.append(name)
            else:
                pieces.append(part if isinstance(part, str) else self._names[part])
        parsed = cst.parse_module(f"{before}{''.join(pieces)}{after}\n").visit(_Filler(parts, self._indent))
        above, below = (
            [it.with_changes(indent=False) for it in lines] for lines in (parsed.header, parsed.footer)
        )
        return [*above, *parsed.body, *below]

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._open.append(node)
        return True

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        self._open.pop()
        if isinstance(original_node, cst.BaseExpression):
            return self._expression(original_node, updated_node)
        if isinstance(original_node, cst.BaseStatement) and self._displaced_comments:
            moved = [cst.EmptyLine(comment=cst.Comment(comment)) for comment in self._displaced_comments]
            self._displaced_comments.clear()
            return updated_node.with_changes(leading_lines=[*updated_node.leading_lines, *moved])
        if isinstance(original_node, cst.IndentedBlock | cst.Module):
            body = self._block(original_node.body, updated_node.body)
            return updated_node.with_changes(body=body)
        if isinstance(original_node, cst.SimpleStatementSuite) and self._touches(original_node):
            line = cst.SimpleStatementLine(
                updated_node.body, trailing_whitespace=updated_node.trailing_whitespace
            )
            return cst.IndentedBlock(self._block([original_node], [line]), indent=self._indent)
        return updated_node

    def _expression(self, original: cst.BaseExpression, node: Any) -> cst.BaseExpression:
        key = self._cst_key(original)
        edits = self._take(key)
        comments = _comments(node) if edits else None
        if removed := [edit for edit in edits if isinstance(edit, RemoveArgument)]:
            written = sorted([*removed[0].node.args, *removed[0].node.keywords], key=start)
            for index in sorted({written.index(edit.argument) for edit in removed}, reverse=True):
                node = arguments.without(node, index)
        for edit in edits:
            if isinstance(edit, AddArgument):
                (line,) = self._parsed(edit.code, edit.node, "f(", ")")
                node = arguments.added(node, line.body[0].value.args[0], edit.position)
        for edit in edits:
            if isinstance(edit, Replace):
                # Parentheses that only group stay around the new code.
                grouped = node.lpar and not isinstance(node, cst.Tuple | cst.GeneratorExp)
                around = {"lpar": node.lpar, "rpar": node.rpar} if grouped else {}
                self._done[key] = node.with_changes(lpar=[], rpar=[]) if grouped else node
                (line,) = self._parsed(edit.code, edit.node)
                node = line.body[0].value.with_changes(**around)
        if comments:
            self._displaced_comments += (comments - _comments(node)).elements()
        self._done[key] = node
        result: cst.BaseExpression = node
        return result

    def _touches(self, line: cst.SimpleStatementLine | cst.SimpleStatementSuite) -> bool:
        return any(self._span(small)[0] in self._edits for small in line.body)

    def _block(self, originals: Sequence[Any], updated: Sequence[Any]) -> list[Any]:
        rows: list[tuple[int, Any]] = []
        for original, statement in zip(originals, updated, strict=True):
            if isinstance(statement, cst.SimpleStatementLine):
                starts = [self._span(small)[0] for small in original.body]
                rows += zip(
                    starts, _split(statement) if self._touches(original) else [statement], strict=False
                )
            else:
                rows.append((self._span(original)[0], statement))
        body = self._statements(rows)
        emptied = all(isinstance(line, cst.EmptyLine) for line in body) and bool(self._open)
        return [*body, cst.SimpleStatementLine([cst.Pass()])] if emptied else body

    def _statements(self, rows: list[tuple[int, Any]]) -> list[Any]:
        body: list[Any] = []
        while rows:
            key, statement = rows[0]
            edits = self._edits.get(key, [])
            if enclose := next((edit for edit in edits if isinstance(edit, Enclose)), None):
                edits.remove(enclose)
                self.pending.remove(enclose)
                count = sum(place <= self._module.span(enclose.last)[0] for place, _ in rows)
                inner = self._statements([(key, statement.with_changes(leading_lines=[])), *rows[1:count]])
                (outer,) = self._parsed(enclose.code, enclose.node, after="\n    pass")
                block = outer.body.with_changes(body=inner)
                body.append(outer.with_changes(body=block, leading_lines=statement.leading_lines))
                rows = rows[count:]
            else:
                body += self._statement(statement, self._take(key))
                rows = rows[1:]
        return body

    def _statement(self, statement: Any, edits: list[TreeEdit]) -> list[Any]:
        before: list[Any] = []
        after: list[Any] = []
        middle = [statement]
        for edit in edits:
            if isinstance(edit, Insert):
                (after if edit.after else before).extend(self._parsed(edit.code, edit.node))
            elif isinstance(edit, Decorate):
                (stub,) = self._parsed(edit.code, edit.node, "@", "\ndef f(): pass")
                middle = [middle[0].with_changes(decorators=[*middle[0].decorators, *stub.decorators])]
            elif isinstance(edit, Replace):
                middle = self._parsed(edit.code, edit.node) if edit.code else []
                if middle:
                    middle[0] = middle[0].with_changes(leading_lines=statement.leading_lines)
                    if all(isinstance(line, cst.SimpleStatementLine) for line in (statement, middle[-1])):
                        middle[-1] = middle[-1].with_changes(
                            trailing_whitespace=statement.trailing_whitespace
                        )
                elif any(line.comment for line in statement.leading_lines):
                    middle = list(statement.leading_lines)
        return [*before, *middle, *after]


def _split(line: cst.SimpleStatementLine) -> list[cst.SimpleStatementLine]:
    """`a; b` as one line for each statement."""
    if len(line.body) == 1:
        return [line]
    lines = [
        cst.SimpleStatementLine([small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)])
        for small in line.body
    ]
    lines[0] = lines[0].with_changes(leading_lines=line.leading_lines)
    lines[-1] = lines[-1].with_changes(trailing_whitespace=line.trailing_whitespace)
    return lines
