"""Lets rank 0 download first, so that the other ranks find the files.

datasets.MNIST(root, download=True)
urlretrieve(url, path)
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import call_taking, is_constant
from codemods.rules.ddp.edits.changes import Change, is_support_call, routed

_FAULT = "every rank would download this at the same time"
_FETCH_A_FILE = words(
    """urlretrieve download_url download_url_to_file download_and_extract_archive extract_archive
    download_file_from_google_drive"""
)
_FETCH_EXACTLY = words("wget.download gdown.download nltk.download")
_FETCH_AND_LOAD = words(
    """torch.hub.load torch.hub.load_state_dict_from_url torch.utils.model_zoo.load_url
    torchvision.models.utils.load_state_dict_from_url"""
)


def download_changes(project: Project, module: Module) -> Iterator[Change]:
    fetches = [call for call in module.calls(*sorted(_FETCH_A_FILE)) if not project.calls.targets(call)]
    for call in (*fetches, *project.calls_in(module, _FETCH_EXACTLY)):
        yield routed(call, "once", _FAULT)
    cached = list(project.calls_in(module, _FETCH_AND_LOAD))
    for word in module.keywords("download", "pretrained", "weights", None):
        taker = call_taking(word.value)
        is_off = is_constant(word.value, False) or is_constant(word.value, None)
        if taker and not is_off and _downloads(project, module, taker, word.arg):
            cached.append(taker)
    yield from (routed(call, "main_first", _FAULT) for call in dict.fromkeys(cached))


def _downloads(project: Project, module: Module, call: ast.Call, option: str | None) -> bool:
    if option is None and "datasets" not in module.text:
        return False
    names = project.names(call.func)
    if option is None:  # **options may hold `download`
        return any(name.startswith("torchvision.datasets.") and "Folder" not in name for name in names)
    if option == "download":
        return _is_own_dataset(project, call) or not (
            project.calls.targets(call) or is_support_call(project, call) or "dict" in names
        )
    return any(name.startswith(("torchvision.models.", "pretrainedmodels.")) for name in names)


def _is_own_dataset(project: Project, call: ast.Call) -> bool:
    """Whether a call makes a subclass of a torchvision dataset, which may download in its base class."""
    bases = (
        base for cls in project.classes.named_by(call.func) for base in project.classes.external_bases(cls)
    )
    return any(base.startswith("torchvision.datasets.") for base in bases)
