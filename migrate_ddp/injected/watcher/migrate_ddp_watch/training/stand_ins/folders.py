"""`ImageFolder` and torchvision's other data sets of labelled photographs."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from typing import Any

from ...hooks import Function, after_import, wrap
from .. import trace
from ..own_files import as_written
from .noise import pixels

_LIKE_A_FOLDER = (
    "ImageFolder ImageNet Imagenette EuroSAT Country211 LSUN LSUNClass Places365 SUN397 SVHN Food101 "
    "Flowers102 StanfordCars FGVCAircraft OxfordIIITPet DTD GTSRB Caltech101 Caltech256"
)
_IMAGES = 24
_SAMPLES = 516
# Enough classes for a top-5 accuracy. Only two are used, so that the labels fit any classifier.
_CLASSES, _USED_CLASSES = 10, 2
_MARK = "_migrate_ddp_stand_in"


def install() -> None:
    after_import("torchvision.datasets", _patch_classes)


def _patch_classes() -> None:
    datasets = sys.modules["torchvision.datasets"]
    for kind in filter(None, (getattr(datasets, name, None) for name in _LIKE_A_FOLDER.split())):
        wrap(kind, "__init__", _initialise)
        if not issubclass(kind, datasets.ImageFolder):
            wrap(kind, "__getitem__", _as_a_folder)
            wrap(kind, "__len__", _as_a_folder)


def _as_a_folder(method: Function, dataset: Any, *args: Any) -> Any:
    if _MARK in vars(dataset):
        method = getattr(sys.modules["torchvision.datasets"].DatasetFolder, method.__name__)
    return method(dataset, *args)


def _initialise(initialise: Function, dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(initialise).bind(dataset, *args, **kwargs).arguments
    given.update(given.pop("kwargs", {}))
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller.startswith("torchvision.") or given.get("root") is None:
        return initialise(dataset, *args, **kwargs)  # type: ignore[no-any-return]
    root = os.path.expanduser(given["root"])
    was_empty = not any(not name.startswith(".") for _, _, names in os.walk(root) for name in names)
    try:
        initialise(dataset, *args, **kwargs)
    except Exception as error:
        # Several data sets may share one root, so torchvision's word for it counts too.
        is_absent = "not found" in str(error) or type(error).__name__ == "URLError"
        if isinstance(error, (TypeError, ValueError)) or not (was_empty or is_absent):
            raise
        _fill(dataset, given)
        kind = initialise.__qualname__.partition(".")[0]
        trace.fact("stand-in", what=f"random images for {kind}({as_written(root)!r})")
    return None


def _fill(dataset: Any, given: dict[str, Any]) -> None:
    classes = [f"class_{index}" for index in range(_CLASSES)]
    files = image_files(32 if "SVHN" in (it.__name__ for it in type(dataset).__mro__) else 256)
    samples = [(files[index % _IMAGES], index % _USED_CLASSES) for index in range(_SAMPLES)]
    vars(dataset).update(
        {_MARK: True},
        root=given["root"],
        transform=given.get("transform"),
        target_transform=given.get("target_transform"),
        loader=given.get("loader") or sys.modules["torchvision.datasets.folder"].default_loader,
        classes=classes,
        class_to_idx={name: index for index, name in enumerate(classes)},
        samples=samples,
        imgs=samples,
        targets=[label for _, label in samples],
    )


def image_files(size: int) -> list[str]:
    """Real files, since a subclass may open them itself. The runs of a comparison share them."""
    image = importlib.import_module("PIL.Image")
    folder = os.path.join(os.path.dirname(trace.REQUEST["folder"]), f"stand-in-images-{size}")
    os.makedirs(folder, exist_ok=True)
    files = [os.path.join(folder, f"{index:04}.png") for index in range(_IMAGES)]
    for file in files:
        if not os.path.exists(file):
            # Smooth, so that the images still differ once a transform has scaled them down.
            picture = image.fromarray(pixels(os.path.basename(file), 8, 8, 3)).resize((size, size))
            with open(partial := f"{folder}-{os.getpid()}", "xb") as stream:
                picture.save(stream, "PNG", compress_level=1)
            os.replace(partial, file)
    return files
