from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import text
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.named_tuples import AS_NAMED_TUPLE, as_named_tuples
from codemods.rules.replication.helpers.unsplit import unsplit_inputs


def find(project: Project) -> Iterator[Diagnosis]:
    inputs = project.fact(unsplit_inputs)
    fixes = as_named_tuples(project, (it.cls for it in inputs))
    for it in inputs:
        if not it.kind:
            yield Diagnosis(
                it.node,
                f"DataParallel does not split the list `{text(it.node)}`, so every replica pairs its chunk "
                "with the first items; pass a tensor of ids or indices instead",
            )
            continue
        found = fixes.get(it.cls) if it.cls else None
        yield Diagnosis(
            it.node,
            f"DataParallel neither splits nor moves the tensors in a `{it.kind}`, so every replica gets the "
            f"whole batch; {AS_NAMED_TUPLE if found else 'pass the tensors, or a dict of them'}",
            found,
        )


RULE = Rule(
    name="unsplit-input",
    group="replication",
    title="Pass what DataParallel can split",
    finds="""A batch that is passed to a wrapper as an object, and a list of strings, numbers or arrays that
        `forward` pairs with the samples of a tensor. Either may come from a loader's `collate_fn` or
        dataset.""",
    why="""DataParallel scatters only tensors, and looks for them only in tuples, lists and dicts. Every
        replica gets the rest whole: an object's tensors stay on the first GPU, and the second chunk's samples
        are silently paired with the first chunk's strings.""",
    error=DEVICE_MISMATCH,
    remedy="""A dataclass of tensors that is only built and read becomes a `NamedTuple`. Otherwise pass
        tensors: the fields of the object, or the index of each string. A script that passes such an object
        keeps DataParallel, since under torchrun every row would come back once for each rank.""",
    example=Example(
        """
        import torch
        from torch import nn

        class Calibrated(nn.ModuleDict):
            def forward(self, x, sites):
                return torch.stack([self[site](row) for row, site in zip(x, sites)])

        model = nn.DataParallel(Calibrated({"north": nn.Linear(4, 2), "south": nn.Linear(4, 2)}))
        y = model(torch.ones(2, 4), ["north", "south"])
        """
    ),
    find=find,
)
