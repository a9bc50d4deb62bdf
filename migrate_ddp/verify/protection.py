"""Builds the command prefix that keeps a run from the user's files and from the network."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from migrate_ddp import injected

Method = Literal["namespaces", "landlock"]
METHODS: tuple[Method, ...] = ("namespaces", "landlock")
"""In order of preference. With `namespaces` a write goes to an overlay; with `landlock` it fails."""

_LAUNCH = """import json, sys
sys.path.append(sys.argv[1])
from confinement.launch import main
main(json.loads(sys.argv[2]), sys.argv[3:])"""


def layer_in(own: Path) -> Path:
    """The overlay's upper folder. It holds what a run wrote outside `own`, each file under its full path."""
    return own / "layer" / "files"


def confined(
    python: Path, method: Method, own: Path, places: Iterable[Path], network: bool, report: bool = False
) -> list[str]:
    """Returns a command prefix under which a command can change only the folder `own`.

    With `report`, the first line of output lists those of `places` whose writes go to `layer_in(own)`.
    """
    layer_in(own).mkdir(parents=True, exist_ok=True)
    request = {"method": method, "own": str(own), "layer": str(layer_in(own))}
    details = {"places": sorted(map(str, places)), "network": network, "report": report}
    folder = str(Path(injected.__file__).parent)
    return [str(python), "-I", "-S", "-B", "-c", _LAUNCH, folder, json.dumps(request | details)]
