"""Keeps a model's large outputs on their ranks, in a loop that takes whole batches.

scores = model(images)             # one for each pixel
loss = criterion(scores, labels)
"""

from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.wrappers import wrapper_uses
from codemods.analysis.source.syntax import call_of, last_name
from codemods.editing.edits import fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.edits.changes import has_earlier_support
from codemods.rules.ddp.loops.plans import Reduction, reduction
from codemods.rules.ddp.scripts.entry_points import entry_points
from codemods.rules.ddp.scripts.reach import Reach

_UPSAMPLING = words(
    """Upsample UpsamplingBilinear2d UpsamplingNearest2d ConvTranspose1d ConvTranspose2d ConvTranspose3d
    PixelShuffle interpolate upsample upsample_bilinear pixel_shuffle"""
)


def _find(project: Project) -> Iterator[Diagnosis]:
    options = project.options
    if (options.converted is None and not options.shard) or project.fact(has_earlier_support):
        return
    earlier = () if options.shard else options.converted or ()
    reaches = [
        it.reach for it in project.fact(entry_points) if it.is_converted and it.script.path not in earlier
    ]
    for call in filter(None, map(call_of, project.fact(wrapper_uses) if reaches else ())):
        own = [reach for reach in reaches if call in reach]
        found = reduction(project, call) if own and not runs_on_replica(project, call) else None
        if found and (_is_folded(found) or any(map(_upsamples, own))):
            message = "Each rank can compute this model's loss on its own outputs, and need not gather them."
            yield Diagnosis(call, message, fix(*found.edits))


def _upsamples(reach: Reach) -> bool:
    return any(call in reach for module in reach.modules for call in module.calls(*_UPSAMPLING))


def _is_folded(found: Reduction) -> bool:
    """A loss on `scores.view(-1, n)` has scores for each token or pixel."""
    return any(last_name(getattr(it.args[0], "func", it)) in ("view", "reshape") for it in found.losses)


RULE = Rule(
    name="reduced-loss",
    group="ddp",
    title="Reduce a loss in place of gathering large outputs",
    finds="""
        A wrapped model that is given whole batches, with outputs for each pixel or token that go to
        one of torch's losses alone. It runs when the script is converted, and under `--strategy sharded`.
    """,
    why="""
        Gathering such outputs takes longer than the step itself, and every GPU would hold them all. The
        loss of the batch follows from two numbers for each rank.
    """,
    error="",
    remedy="""
        The fix calls the model through `ddp.run_apart` and the loss through `ddp.loss`. The batches and the
        random numbers stay the same, so it also applies under `--strategy exact`.
    """,
    example=Example(
        before="""
            import torch
            import ddp_support as ddp
            ddp.setup()

            model = ddp.parallelize(torch.nn.ConvTranspose2d(3, 21, 4, 4).cuda())
            criterion = torch.nn.CrossEntropyLoss()
            for images, labels in torch.utils.data.DataLoader(photos, batch_size=16, collate_fn=pad):
                criterion(model(images), labels.cuda()).backward()
        """,
        after="""
            import torch
            import ddp_support as ddp
            ddp.setup()

            model = ddp.parallelize(torch.nn.ConvTranspose2d(3, 21, 4, 4).cuda())
            criterion = torch.nn.CrossEntropyLoss()
            for images, labels in torch.utils.data.DataLoader(photos, batch_size=16, collate_fn=pad):
                ddp.loss(criterion, ddp.run_apart(model, images), labels.cuda()).backward()
        """,
        path="train.py",
    ),
    find=_find,
)
