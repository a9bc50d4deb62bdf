"""What a caller can ask of the codemods."""

from dataclasses import dataclass
from pathlib import Path

SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
SUFFIXES = (".py", ".ipynb", *SHELL_SUFFIXES, "pyproject.toml", "setup.cfg", "README.md")
"""The kinds of file that belong to a project."""

MAX_SOURCE_BYTES = 2_000_000
MAX_NOTEBOOK_BYTES = 50_000_000


@dataclass(frozen=True)
class Options:
    select: tuple[str, ...] = ()
    """Rules or groups to run; all of them when empty."""
    ignore: tuple[str, ...] = ()
    unsafe_fixes: bool = False
    single_gpu: bool = False
    """Also convert the training scripts that never used DataParallel."""
    shard: bool = False
    """Shard the training loops that allow it, and report the others."""
    shard_new: bool = False
    """In the scripts that this rewrite converts, shard the loops where that is known to be safe."""
    converted: frozenset[str] | None = None
    """The scripts that were converted when the rewrite began. The engine sets it."""
    findings_only: bool = False
    """No fix will be read or applied, so a rule may leave out its edits. The engine sets it."""
    only: frozenset[str] | None = None
    """Report and edit just these files. The others are read for context."""
    folder_name: str = ""
    """The name of the project's folder, by which it is imported if it is a package itself."""
    libraries: tuple[Path, ...] = ()
    """Folders of installed packages, where the source of third-party classes is read."""
