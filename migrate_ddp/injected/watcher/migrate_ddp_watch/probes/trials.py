"""Builds and calls a class from a recipe, and notes how far that got."""

from __future__ import annotations

import inspect
import os
import random
import signal
import sys
import traceback
from contextlib import contextmanager
from types import FrameType
from typing import Any, Dict, Iterator

import torch
from torch import nn

from ..sketches import is_readable
from . import guesses
from .guesses import Guess
from .importing import class_at

Recipe = Dict[str, Guess]
"""A guess for each slot, such as "class", "device", "build.depth", "build.options.width" or "call.x"."""

_DEFAULT: Guess = ["default"]
_PROJECT = os.getcwd() + os.sep


class _TooSlow(BaseException):
    pass


@contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def interrupt(*_: Any) -> None:
        raise _TooSlow(f"it took more than {seconds} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


FAILURES = (Exception, SystemExit, _TooSlow)


def describe(error: BaseException) -> str:
    frames = [it for it in traceback.extract_tb(error.__traceback__) if it.filename.startswith(_PROJECT)]
    place = f" ({frames[-1].filename[len(_PROJECT) :]}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}{place}."


def seed() -> None:
    random.seed(0)
    torch.manual_seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)


def moved(value: Any, device: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) in (list, tuple):
        return type(value)(moved(item, device) for item in value)
    return {key: moved(item, device) for key, item in value.items()} if type(value) is dict else value


def _initialised(cls: Any, args: Any, kwargs: Any) -> nn.Module:
    """Builds the module, and gives random values to weights that it leaves as `torch.empty`.

    In deterministic mode, torch fills uninitialised memory with NaN, which shows those weights.
    """
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        module: nn.Module = cls(*args, **kwargs)
    finally:
        torch._C._set_deterministic_algorithms(False)
    for weight in (*nn.Module.parameters(module), *module.buffers()):
        if is_readable(weight) and weight.layout == torch.strided and weight.isnan().any():
            weight.data.copy_(torch.where(weight.isnan(), torch.randn_like(weight) / 10, weight.data))
    return module


class Trial:
    """One attempt to build a class and call it."""

    def __init__(self, recipe: Recipe, defaults: dict[str, str], outputs: list[Guess]) -> None:
        self.recipe = dict(recipe)
        """A slot that is missing gets its first guess when it is needed."""
        self.alternatives: dict[str, list[Guess]] = {}
        self.reached: set[tuple[str, int, int]] = set()
        self.error: BaseException | None = None
        self.result: Any = None
        self._defaults, self._outputs = defaults, outputs

    def _choose(self, slot: str, options: list[Guess]) -> Guess:
        self.alternatives[slot] = options
        return self.recipe.setdefault(slot, options[0])

    def _value(self, slot: str, module: nn.Module | None, default: Any = inspect.Parameter.empty) -> Any:
        name = slot.rpartition(".")[2]
        options = guesses.for_argument(name, module, self._outputs)
        if name in self._defaults and self._defaults[name] != "None":
            options.insert(0, ["literal", self._defaults[name]])
        if isinstance(default, bool):
            options = [_DEFAULT, ["literal", repr(not default and "pretrain" not in name)]]
        elif default is not inspect.Parameter.empty:
            options = [_DEFAULT, *options[: 20 if default is None else 2]]
        guess = self._choose(slot, options)
        return (
            default
            if guess == _DEFAULT
            else guesses.build(guess, lambda key: self._value(f"{slot}.{key}", None))
        )

    def _arguments(
        self, stage: str, function: Any, module: nn.Module | None
    ) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = [], {}
        for parameter in list(inspect.signature(function).parameters.values())[1:]:
            slot = f"{stage}.{parameter.name}"
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                if self.recipe.get(slot, [""])[0] == "recorded":
                    value = self._value(slot, module)
                    kwargs.update(value) if isinstance(value, dict) else args.extend(value)
                elif module is not None and not args and parameter.kind == parameter.VAR_POSITIONAL:
                    args.append(self._value(slot, module))
            elif parameter.kind == parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = self._value(slot, module, parameter.default)
            else:
                args.append(self._value(slot, module, parameter.default))
        return args, kwargs

    def prepare(self, device: str) -> tuple[nn.Module, Any, Any]:
        """Returns a new module on `device`, and the arguments for its forward(), still on the CPU."""
        cls = class_at(*self.recipe["class"])
        seed()
        args, kwargs = self._arguments("build", cls.__init__, None)
        module = _initialised(cls, args, kwargs).to(device)
        seed()
        return (module, *self._arguments("call", cls.forward, module))

    @property
    def device(self) -> str:
        return str(self._choose("device", [["cuda:0"], ["cpu"]])[0])

    def run(self) -> Trial:
        try:
            with time_limit(20), self._tracing():
                module, args, kwargs = self.prepare(self.device)
                self.result = module(*moved(args, self.device), **moved(kwargs, self.device))
        except FAILURES as error:
            self.error = error
        return self

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Records each bytecode instruction reached, so that getting further within a line counts too."""

        def note(frame: FrameType, _event: str, _argument: Any) -> Any:
            self.reached.add((frame.f_code.co_filename[len(_PROJECT) :], frame.f_lineno, frame.f_lasti))
            return note

        def enter(frame: FrameType, _event: str, _argument: Any) -> Any:
            if not frame.f_code.co_filename.startswith(_PROJECT):
                return None
            frame.f_trace_opcodes = True
            return note

        sys.settrace(enter)
        try:
            yield
        finally:
            sys.settrace(None)

    def missed(self, path: str, statements: list[list[int]]) -> list[int]:
        """Returns the first lines of those `statements` that the trial did not reach."""
        lines = {line for file, line, _ in self.reached if file == path}
        return [first for first, last in statements if lines.isdisjoint(range(first, last + 1))]
