"""Python imports this at startup. It is alone in its folder, because the folder is on the user's path."""

import importlib.machinery
import importlib.util
import os
import sys

# The user's environment may hold no migrate_ddp, or another version of it.
PACKAGE_ALIAS = "_migrate_ddp_virtual_gpu"
FOLDER = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: importlib.machinery.ModuleSpec) -> None:
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _activate() -> None:
    package_file = os.path.join(os.path.dirname(FOLDER), "__init__.py")
    spec = importlib.util.spec_from_file_location(PACKAGE_ALIAS, package_file)
    assert spec is not None
    _execute(spec)
    importlib.import_module(PACKAGE_ALIAS + ".activation").activate()


def _run_shadowed_sitecustomize() -> None:
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = folders[folders.index(FOLDER) + 1 :] if FOLDER in folders else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        _execute(spec)


if PACKAGE_ALIAS not in sys.modules:
    _activate()
    _run_shadowed_sitecustomize()
