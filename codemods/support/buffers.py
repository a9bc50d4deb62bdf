"""Plain attributes that follow their module to other devices and onto replicas."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
import weakref
from collections import deque
from typing import Any, Callable

import torch
from torch import nn


class Replicated:
    """Declares a plain attribute that holds tensors or layers, such as a list, a dict or a bound method.

    Its loose tensors become non-persistent buffers, so `to()` moves them and checkpoints stay the same.
    On a replica it holds that replica's own tensors and layers, not those of the first GPU.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner, self.name, self.links = owner, name, f"_links_of_{name}"

    def __set__(self, module: Any, value: Any) -> None:
        state = vars(module)
        state[self.name], state[self.links] = value, []
        if state.get("_is_replica") or state.get("_runs_chunk"):  # what forward() assigns is lost
            return
        for key in [key for key in module._buffers if key.startswith(f"{self.name}[")]:
            delattr(module, key)
        members = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
        paths = {id(member): path for path, member in members if "[" not in path}

        def link(member: Any) -> Any:
            if id(member) not in paths and _is_loose(member):
                paths[id(member)] = f"{self.name}[{len(state[self.links])}]"
                module.register_buffer(paths[id(member)], member, persistent=False)
            if id(member) in paths:
                state[self.links].append((paths[id(member)], member))
            return member

        _substituted(value, link)

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return getattr(super(self.owner, owner), self.name, self)
        state = vars(module)
        if self.name not in state:  # an inherited method; failing that, nn.Module looks for a layer
            return getattr(super(self.owner, module), self.name)
        # Moving a module replaces only its buffers. A replica has its own of everything.
        on_replica, links = state.get("_is_replica"), state.get(self.links, ())
        followed = (link for link in links if on_replica or _is_loose(link[1]))
        now = {id(old): _member_at(module, path) for path, old in followed}
        if any(id(new) != old for old, new in now.items()):
            state[self.name] = _substituted(state[self.name], lambda old: now.get(id(old), old))
            state[self.links] = [] if on_replica else [(path, now.get(id(old), old)) for path, old in links]
        return state[self.name]

    def __delete__(self, module: Any) -> None:
        self.__set__(module, None)
        del vars(module)[self.name]


def refresh(module: nn.Module, name: str) -> None:
    """Takes note of what was added to a `Replicated` attribute, or registered, since it was assigned."""
    if hasattr(module, name):
        setattr(module, name, getattr(module, name))


def link_children(module: nn.Module, name: str) -> None:
    """On a replica, points this attribute of its layers at the replica instead of the original."""
    if vars(module).get("_is_replica"):
        # A replica is a shallow copy, so it shares its dict of hooks with its original and nothing else.
        replicas = {id(layer._forward_hooks): layer for layer in module.modules()}

        def own(member: Any) -> Any:
            return replicas.get(id(getattr(member, "_forward_hooks", None)), member)

        for layer in replicas.values():
            if name in vars(layer):
                vars(layer)[name] = _substituted(vars(layer)[name], own)


def _is_loose(member: Any) -> bool:
    """A tensor that is trained must stay the object that its optimizer knows."""
    return type(member) is torch.Tensor and not member.requires_grad


def _member_at(module: nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module) if path else module


def _substituted(value: Any, swap: Callable[[Any], Any], above: tuple[int, ...] = ()) -> Any:
    """`value` with `swap` applied to each tensor and layer in it. Only what changes is copied."""
    if isinstance(value, (torch.Tensor, nn.Module)):
        return swap(value)
    parts, rebuild = _taken_apart(value) if id(value) not in above else _taken_apart(None)
    swapped = [_substituted(part, swap, (*above, id(value))) for part in parts]
    return rebuild(swapped) if any(new is not old for new, old in zip(swapped, parts)) else value


def _taken_apart(value: Any) -> tuple[list[Any], Any]:
    """What a value refers to, and a function that makes its like from other such parts."""

    def refilled(parts: list[Any]) -> Any:
        twin = copy.copy(value)
        for key, part in zip(value if isinstance(value, dict) else range(len(parts)), parts):
            twin[key] = part
        return twin

    def closed_over(parts: list[Any]) -> Any:
        cells = [c if p is c.cell_contents else types.CellType(p) for c, p in zip(closure, parts)]
        defaults = tuple(parts[len(cells) :])
        twin = types.FunctionType(value.__code__, value.__globals__, None, defaults, tuple(cells))
        twin.__kwdefaults__ = value.__kwdefaults__
        return twin

    def with_attributes(parts: list[Any]) -> Any:
        twin = value.__class__.__new__(value.__class__)
        vars(twin).update(zip(vars(value), parts))
        return twin

    if isinstance(value, (dict, list, deque)):
        return list(value.values() if isinstance(value, dict) else value), refilled
    if isinstance(value, (tuple, set)):
        return list(value), getattr(value, "_make", type(value))
    if isinstance(value, types.MethodType):
        return [value.__self__], lambda parts: types.MethodType(value.__func__, parts[0])
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords], lambda p: functools.partial(p[0], *p[1], **p[2])
    if isinstance(value, weakref.ref):
        return [value()], lambda parts: weakref.ref(parts[0])
    if isinstance(value, types.FunctionType):
        closure = value.__closure__ or ()
        if any(cell == types.CellType() for cell in closure):  # a variable that is not assigned yet
            return [], None
        return [*(cell.cell_contents for cell in closure), *(value.__defaults__ or ())], closed_over
    is_record = isinstance(value, (types.SimpleNamespace, torch.distributions.Distribution))
    fields = list(vars(value).values()) if hasattr(value, "__dict__") and not isinstance(value, type) else []
    if is_record or dataclasses.is_dataclass(value) or any(isinstance(part, nn.Module) for part in fields):
        return fields, with_attributes
    return [], None
