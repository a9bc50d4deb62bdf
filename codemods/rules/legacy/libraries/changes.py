"""The kinds of entry in the table of removed names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    new: str | None
    """What to write instead. None if there is no fix."""
    advice: str = ""
    """What to do where there is no fix, or why the fix is unsafe."""
    is_recent: bool = False
    """Whether `new` would fail on an old release that is still in use."""
    defaults: tuple[str, ...] = ()
    """The old defaults, as `name=value`, which a call of the new function must spell out."""


def by_hand(advice: str) -> Change:
    return Change(None, advice)


def recent(new: str) -> Change:
    return Change(new, is_recent=True)


def differs(new: str, how: str, *defaults: str) -> Change:
    return Change(new, how, defaults=defaults)
