"""A Jupyter notebook, seen as one Python file made of its code cells."""

import json
import re
from dataclasses import dataclass

from codemods.analysis.source import Module

_CELL_END = "\n#<end of cell>\n"
_MASK = "pass  #<not python>"
_MAGIC = re.compile(
    r"^([ \t]*)(?=[%!?]+[\w./]|! |\w+ *= *[%!]|[\w.]+\?+$|(?:pip|cd|ls) [\w.~/-])", re.MULTILINE
)
_FOREIGN_CELL = re.compile(r"\s*%%(?!time|capture|prun)")
_SOURCE_KEY = re.compile(r'(?<!\\)"source"\s*:\s*')


@dataclass(frozen=True)
class _Cell:
    code: str
    start: int
    end: int
    """Where the cell's source stands in the JSON, so that an edit touches nothing else."""


class Notebook(Module):
    def decode(self, content: bytes) -> str:
        self._json = content.decode()
        cells = json.loads(content).get("cells")
        if not isinstance(cells, list):
            raise ValueError("only notebook format 4 is read")
        decoder = json.JSONDecoder()
        stored = (
            (key.end(), *decoder.raw_decode(self._json, key.end()))
            for key in _SOURCE_KEY.finditer(self._json)
        )
        self._cells = []
        for cell in cells:
            start, source, end = next(entry for entry in stored if entry[1] == cell["source"])
            if cell["cell_type"] == "code":
                self._cells.append(_Cell("".join(source), start, end))
        return "".join(_masked(cell.code) + _CELL_END for cell in self._cells)

    def encode(self, text: str) -> bytes:
        document = self._json
        codes = text.replace(_MASK, "").split(_CELL_END)[:-1]
        for cell, code in reversed(list(zip(self._cells, codes, strict=True))):
            if code != cell.code:
                written = _formatted(
                    code, like=document[cell.start : cell.end], ascii_only=document.isascii()
                )
                document = document[: cell.start] + written + document[cell.end :]
        return document.encode()

    def line_in_file(self, line: int) -> int:
        for cell in self._cells:
            length = cell.code.count("\n") + 2
            if line <= length:
                one_string_per_line = "\n" in self._json[cell.start : cell.end]
                return self._json.count("\n", 0, cell.start) + 1 + line * one_string_per_line
            line -= length
        return 1


def _masked(code: str) -> str:
    """Hide what only IPython reads."""
    if _FOREIGN_CELL.match(code):
        return re.sub(r"(?m)^", _MASK, code)
    return _MAGIC.sub(rf"\1{_MASK}", code)


def _formatted(code: str, like: str, ascii_only: bool) -> str:
    layout = re.fullmatch(r"\[(\s*).*?(\s*)\]", like, re.DOTALL)
    if not layout:
        return json.dumps(code, ensure_ascii=ascii_only)
    lines = (json.dumps(line, ensure_ascii=ascii_only) for line in re.findall(r".*\n|.+", code))
    return f"[{layout[1]}{(',' + (layout[1] or ' ')).join(lines)}{layout[2]}]"
