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
    """The old function's defaults, as `name=value`. The fix adds them to each call."""


def by_hand(advice: str) -> Change:
    """There is no fix. The finding gives this advice."""
    return Change(None, advice)


def recent(new: str) -> Change:
    """A replacement that old releases lack. The fix is safe only if the installed release is known."""
    return Change(new, is_recent=True)


def differs(new: str, how: str, *defaults: str) -> Change:
    """A replacement that computes something else, so the fix is unsafe. `how` says what differs."""
    return Change(new, how, defaults=defaults)
