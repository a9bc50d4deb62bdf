"""The time that all runs of a found command may take together."""

import os
from dataclasses import dataclass

from migrate_ddp.project.settings import Settings

_SECONDS = 220
_MOST_SLOWDOWN = 4


class OutOfTime(Exception):
    pass


@dataclass
class Budget:
    seconds: float
    spent: float = 0

    @classmethod
    def of(cls, settings: Settings) -> "Budget":
        return cls(_SECONDS if settings.timeout == Settings.timeout else settings.timeout)

    @property
    def is_half_spent(self) -> bool:
        return self.spent > self.seconds / 2

    def spend(self, seconds: float) -> None:
        """Time on an overloaded machine counts less, so that a `batch` of many jobs gets as far as one."""
        self.spent += seconds / min(max(1, os.getloadavg()[0] / (os.cpu_count() or 1)), _MOST_SLOWDOWN)
        if self.spent > self.seconds:
            raise OutOfTime(f"It needs more than the {self.seconds:.0f} s that a command gets without --run.")
