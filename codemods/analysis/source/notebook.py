"""Reads a Jupyter notebook as one Python file made of its code cells, and writes edits back.

%matplotlib inline     # masked, since only IPython parses it
print(loss.data[0])
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from codemods.analysis.source.files import Module

_CELL_END = "\n#<end of cell>\n"
_HIDDEN = "#<not python>"
_MASK = f"pass  {_HIDDEN}"
_MAGIC = re.compile(
    r"""^(?P<indent>[ \t]*)
    (?=[%?]+[\w./*] | !(?!=) | [\w.,\[\]() ]+=[ ]*[%!] | [\w.*]+\?+[ ]*$
      | (?:pip|conda|cd|ls|cat|cp|mv|rm|mkdir)[ ](?![-/]=)[\w.~/-])
    (?P<command>(?:.*\\\r?\n)*.*)""",
    re.MULTILINE | re.VERBOSE,
)
_FOREIGN_CELL = re.compile(r"\s*%%(?!time|capture|prun)")
_SOURCE_KEY = re.compile(r'"source"(?<!\\"source")\s*:\s*')  # a literal prefix makes the search fast


@dataclass(frozen=True)
class _Cell:
    number: int
    code: str
    start: int
    end: int
    """Where the cell's source stands in the JSON, so that an edit touches nothing else."""


class Notebook(Module):
    def __init__(self, path: str, content: bytes) -> None:
        try:
            super().__init__(path, content)
        except SyntaxError as error:
            cell, line = self._cell_at(error.lineno or 1)
            error.msg += f", on line {line} of cell {cell.number}"
            raise

    def decode(self, content: bytes) -> str:
        self._json = content.decode()
        document = json.loads(content)
        cells = document.get("cells")
        if not isinstance(cells, list):
            raise ValueError("only notebook format 4 is read")
        decoder = json.JSONDecoder()
        stored = (
            (key.end(), *decoder.raw_decode(self._json, key.end()))
            for key in _SOURCE_KEY.finditer(self._json)
        )
        self._cells = []
        for number, cell in enumerate(cells if _is_python(document) else (), 1):
            if "source" in cell:  # a later minor version may add any type of cell
                start, source, end = next(entry for entry in stored if entry[1] == cell["source"])
                if cell["cell_type"] == "code":
                    self._cells.append(_Cell(number, "".join(source), start, end))
        return "".join(_masked(cell.code) + _CELL_END for cell in self._cells)

    def encode(self, text: str) -> bytes:
        document = self._json
        codes = text.replace(_MASK, "").replace(_HIDDEN, "").split(_CELL_END)[:-1]
        for cell, code in reversed(list(zip(self._cells, codes, strict=True))):
            if code != cell.code:
                written = _formatted(
                    code, like=document[cell.start : cell.end], ascii_only=document.isascii()
                )
                document = document[: cell.start] + written + document[cell.end :]
        return document.encode()

    def line_in_file(self, line: int) -> int:
        cell, line = self._cell_at(line)
        one_string_per_line = "\n" in self._json[cell.start : cell.end]
        return self._json.count("\n", 0, cell.start) + 1 + line * one_string_per_line

    def _cell_at(self, line: int) -> tuple[_Cell, int]:
        """The cell that holds a line of the text, and which of its lines that is."""
        for cell in self._cells[:-1]:
            length = cell.code.count("\n") + _CELL_END.count("\n")
            if line <= length:
                return cell, line
            line -= length
        return self._cells[-1], line


def _is_python(document: dict[str, Any]) -> bool:
    metadata = document.get("metadata", {})
    language = metadata.get("language_info", {}).get("name") or metadata.get("kernelspec", {}).get("language")
    return "python" in (language or "python").lower()


def _masked(code: str) -> str:
    """Turns magics and shell commands into comments, so that the cell parses as Python."""
    if _FOREIGN_CELL.match(code):
        return re.sub(r"(?m)^", _MASK, code)
    if not _MAGIC.search(code):
        return code
    try:
        Module("cell", code.encode())  # a line may also start with the operator %
    except SyntaxError:
        return _MAGIC.sub(lambda it: it["indent"] + _MASK + it["command"].replace("\n", f"\n{_HIDDEN}"), code)
    return code


def _formatted(code: str, like: str, ascii_only: bool) -> str:
    """A cell's source as JSON, in the layout of `like`, which is its earlier source."""
    layout = re.fullmatch(r"\[(\s*).*?(\s*)\]", like, re.DOTALL)
    if not layout:
        return json.dumps(code, ensure_ascii=ascii_only)
    lines = (json.dumps(line, ensure_ascii=ascii_only) for line in re.findall(r".*\n|.+", code))
    return f"[{layout[1]}{(',' + (layout[1] or ' ')).join(lines)}{layout[2]}]"
