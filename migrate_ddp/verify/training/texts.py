"""Lines of output, apart from what changes from run to run."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

TERMINAL_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_NUMBER = re.compile(r"(?<![A-Za-z@\d.])-?\d+(?:\.(\d*))?(?:[eE]([-+]?\d+))?")
_WARNING = re.compile(
    r"^\S.*:\d+: \w*Warning: .*\n(?:.+\n){0,8}?  .*\n|^\S.*Warning: .*\n"  # Python's, with their source
    r"|^\[(?:rank\d+\]:\[)?[WIE]\d+ .*\n|^\[Gloo\].*\n",  # those of torch's C++
    re.M,
)
_METRIC = re.compile(
    r"loss|acc|err|score|ppl|perplex|psnr|ssim|iou|dice|auc|f1|top|prec|recall|mse|mae|map\b|bleu|nll|epe|metric",
    re.I,
)
_TIMING = re.compile(r"time|\beta\b|elapsed|speed|sec|\bmem", re.I)
_UNIT = re.compile(r"\s?(?:m?s\b|sec|min|it/|:\d|/s\b)")
_HELD_OUT = re.compile(r"val|test|eval|dev\b", re.I)


@dataclass(frozen=True)
class Metric:
    label: str
    text: str
    last_place: float
    line: str

    def is_close_to(self, other: "Metric", precision: float) -> bool:
        """Rounding may have gone the other way, unless the figure is a count."""
        allowed = precision * abs(float(self.text)) + (1.01 * self.last_place if self.last_place < 1 else 0)
        return abs(float(self.text) - float(other.text)) <= allowed

    @property
    def is_held_out(self) -> bool:
        """Whether it speaks of validation, and not of the training batches."""
        named = self.label if "train" in self.line.lower() else self.line
        return bool(_HELD_OUT.search(named))


def _cleaned(text: str) -> str:
    return _WARNING.sub("", TERMINAL_CODE.sub("", text).replace("\r\n", "\n"))


def is_metric(label: str) -> bool:
    return bool(_METRIC.search(" ".join(label.split()[-2:]))) and not _TIMING.search(label)


def pattern(line: str) -> str:
    return " ".join(re.sub(r"[-+]?\d[\d.]*(?:[eE][-+]?\d+)?", "#", line).split())


def patterns(text: str) -> Counter[str]:
    """How often each line occurs, whatever its numbers. Progress bars, which redraw at will, are left out."""
    lines = _cleaned(text).split("\n")
    found = Counter(pattern(line) for line in lines if "\r" not in line)
    return Counter({line: times for line, times in found.items() if re.search(r"\w|#", line)})


def kind_of_file(name: str) -> str:
    """A file's name without the times, ids and figures in it."""
    return re.sub(
        r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}|\d+",
        "#",
        re.sub(r"(tfevents)\..*", r"\1", name),
    )


def labelled(name: str, text: str) -> str:
    """A table as lines that name their figures."""
    if not name.endswith((".csv", ".tsv")):
        return text
    rows = csv.reader(text.splitlines(), delimiter="\t" if "\t" in text else ",")
    header = next(rows, [])
    return "\n".join(
        " ".join(f"{label} {cell}" for label, cell in zip(header, row, strict=False)) for row in rows
    )


def metrics(text: str) -> dict[str, list[Metric]]:
    """The losses, accuracies and the like in a text, by the labels on their line."""
    found: dict[str, list[Metric]] = {}
    for line in _cleaned(text).split("\n"):
        if "\r" not in line and (figures := list(_metrics_in(line))):
            found.setdefault(", ".join(dict.fromkeys(it.label for it in figures)), []).extend(figures)
    return found


def _metrics_in(line: str) -> Iterator[Metric]:
    end, label = 0, ""
    for number in _NUMBER.finditer(line):
        lead = line[end : number.start()]
        lead, end = re.sub(r"^\w*", "", lead) if end else lead, number.end()  # without the last number's unit
        if lead.strip() != "(":  # as in "Loss 0.5 (0.6)"
            label = " ".join(re.findall(r"[A-Za-z][\w@/-]*", re.split("[|,;]", lead)[-1])[-3:])
        if is_metric(label) and not _UNIT.match(line, end):
            exponent = min(int(number[2] or 0), 300) - len(number[1] or "")
            yield Metric(label, number[0], 10.0**exponent, " ".join(line.split())[:200])
