"""Pretrained weights of torchvision, timm and transformers. The real ones are tried first."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections import OrderedDict
from typing import Any

from ...hooks import Function, after_import, wrap
from .. import trace
from .noise import seed_of

_TORCHVISION_URL = re.compile(r".*(?:pytorch\.org|/pytorch)/models/(\w+?)(?:_google)?-\w+\.pth")


class _Absent(OrderedDict):  # type: ignore[type-arg]
    """A state dict that tells `load_state_dict` to make the weights up."""


def install() -> None:
    patches = {
        "torch.hub": _patch_hub,
        "torchvision.models._api": _patch_torchvision,
        "timm.models._builder": _patch_timm,
        "transformers.modeling_utils": _patch_transformers,
        "transformers.models.auto.configuration_auto": _patch_auto_config,
    }
    for name, patch in patches.items():
        after_import(name, lambda name=name, patch=patch: patch(sys.modules[name]))  # type: ignore[misc]


def _randomise(model: Any, name: str) -> None:
    """A frozen model outside the wrapper must be equal on all ranks, whatever their seeds."""
    torch = sys.modules["torch"]
    generator = torch.Generator().manual_seed(seed_of(name))
    for key, parameter in model.named_parameters():
        if parameter.dim() > 1 and parameter.numel():
            values = torch.rand(parameter.shape, generator=generator, device="cpu")
            parameter.data.copy_(values.sub_(0.5).mul_((12 / parameter[0].numel()) ** 0.5))
        else:
            parameter.data.fill_("bias" not in key)
    trace.fact("stand-in", what=f"random weights for {name}")


def _patch_hub(hub: Any) -> None:
    wrap(hub, "load_state_dict_from_url", _from_url)


def _from_url(load: Function, url: str, *args: Any, **kwargs: Any) -> Any:
    """Only the files of torchvision's models, since no other URL tells the keys and shapes."""
    try:
        return load(url, *args, **kwargs)
    except OSError:
        known = _TORCHVISION_URL.fullmatch(url)
        is_torchvisions = sys._getframe(2).f_globals.get("__name__", "").startswith("torchvision.")
        build = getattr(sys.modules.get("torchvision.models"), known[1], None) if known else None
        if is_torchvisions or not (known and inspect.isfunction(build)):
            raise
    with sys.modules["torch"].random.fork_rng(devices=[]):
        model = build()
    _randomise(model, known[1])
    return model.state_dict()


def _patch_torchvision(api: Any) -> None:
    if hasattr(api.WeightsEnum, "get_state_dict"):
        wrap(api.WeightsEnum, "get_state_dict", _get_state_dict)
        wrap(sys.modules["torch"].nn.Module, "load_state_dict", _load_state_dict)


def _get_state_dict(get: Function, weights: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return get(weights, *args, **kwargs)
    except OSError:
        absent = _Absent()
    vars(absent)["name"] = type(weights).__name__.replace("_Weights", "")
    return absent


def _load_state_dict(load: Function, model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(state_dict, _Absent):
        _randomise(model, vars(state_dict)["name"])
        state_dict = model.state_dict()
    return load(model, state_dict, *args, **kwargs)


def _patch_timm(builder: Any) -> None:
    def load_pretrained(load: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        try:
            load(model, *args, **kwargs)
        except OSError:
            _randomise(model, getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__))

    wrap(builder, "load_pretrained", load_pretrained)


def _wrap_from_pretrained(owner: Any, wrapper: Function) -> None:
    original = owner.from_pretrained.__func__

    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        try:
            return original(kind, name, *args, **kwargs)
        except OSError:
            if (made := wrapper(kind, str(name), args, kwargs)) is None:
                raise
        return made

    owner.from_pretrained = classmethod(from_pretrained)


def _patch_transformers(modeling: Any) -> None:
    _wrap_from_pretrained(modeling.PreTrainedModel, _transformer)
    configuration = sys.modules["transformers.configuration_utils"]
    _wrap_from_pretrained(configuration.PretrainedConfig, _default_config)


def _patch_auto_config(auto: Any) -> None:
    def by_name(_: Any, name: str, args: Any, kwargs: Any) -> Any:
        """`bert-base-uncased` names the architecture `bert`."""
        words = re.split(r"[^a-z0-9]+", os.path.basename(name.rstrip("/")).lower())
        kind = next((word for word in words if word in auto.CONFIG_MAPPING), None)
        return _default_config(auto.CONFIG_MAPPING[kind], name, args, kwargs) if kind else None

    _wrap_from_pretrained(auto.AutoConfig, by_name)


def _default_config(kind: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    config = kind()
    # The default of a large language model has billions of weights.
    if not getattr(config, "model_type", "") or getattr(config, "hidden_size", 0) > 1024:
        return None
    unused = {key: value for key, value in kwargs.items() if not hasattr(config, key)}
    for key in kwargs.keys() - unused.keys():
        setattr(config, key, kwargs[key])
    trace.fact("stand-in", what=f"the default {kind.__name__} for {name}")
    return (config, {}) if kwargs.get("return_unused_kwargs") else config


def _transformer(kind: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    config = kwargs.get("config") or kind.config_class.from_pretrained(name, **kwargs)
    with sys.modules["torch"].random.fork_rng(devices=[]):
        model = kind(config, *args)
    _randomise(model, name)
    return model.eval()
