import ast
from collections.abc import Iterator

from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, Instance, Made, Value
from codemods.analysis.source.syntax import is_load, last_name, text
from codemods.editing.edits import fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries.fallbacks import has_fallback
from codemods.rules.legacy.libraries.releases import is_reached

_RENAMED = {"train_data": "data", "test_data": "data", "train_labels": "targets", "test_labels": "targets"}
_CIFAR = frozenset(f"torchvision.datasets.{home}CIFAR{size}" for home in ("", "cifar.") for size in (10, 100))


def find(project: Project) -> Iterator[Diagnosis]:
    for old, new in _RENAMED.items():
        uses = list(project.attributes(old))
        if not (uses and any(project.references_to(*_CIFAR)) and is_reached(project, "torchvision 0.3")):
            continue
        stores = [it for it in uses if not is_load(it)]
        is_own = stores or any(project.classes.members(cls, old) for cls in project.classes.all)
        if any(_is_cifar(project, it.value, old) for it in stores):
            continue  # the project keeps the old name itself
        for use in (
            it for it in uses if is_load(it) and not has_fallback(it, (*_RENAMED, *_RENAMED.values()))
        ):
            # A loader's data set is out of sight, so it counts only if nothing else has this attribute.
            if _is_cifar(project, use.value, old) or (last_name(use.value) == "dataset" and not is_own):
                message = f"`{text(use)}` fails since torchvision 0.2.2; the fix reads `{new}`"
                yield Diagnosis(use, message, fix(replace(use, use.value, f".{new}")))


def _is_cifar(project: Project, node: ast.expr, attribute: str) -> bool:
    def is_cifar(value: Value) -> bool:
        if not isinstance(value, Instance):
            return isinstance(value, Made) and value.name in _CIFAR
        classes = project.classes
        return bool(classes.external_bases(value.cls) & _CIFAR) and not classes.members(value.cls, attribute)

    values = project.infer(node)
    return any(map(is_cifar, values)) and (is_self(node) or all(map(is_cifar, values - {UNKNOWN})))


RULE = Rule(
    name="cifar-attribute",
    group="legacy",
    title="Read CIFAR's data and targets",
    finds="""`train_data`, `test_data`, `train_labels` and `test_labels` of torchvision's CIFAR-10 and
        CIFAR-100, as in a subclass that also returns a sample's index. A project that sets them itself is
        left alone.""",
    why="Since torchvision 0.2.2, both splits keep their samples in `data` and `targets`.",
    error="AttributeError: 'CIFAR10' object has no attribute 'train_data'",
    remedy="The fix reads the new name.",
    example=Example(
        """
        from torchvision import datasets

        class Indexed(datasets.CIFAR10):
            def __getitem__(self, index):
                return self.train_data[index], self.train_labels[index], index
        """,
        """
        from torchvision import datasets

        class Indexed(datasets.CIFAR10):
            def __getitem__(self, index):
                return self.data[index], self.targets[index], index
        """,
    ),
    find=find,
)
