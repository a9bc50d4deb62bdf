"""Python imports this at startup. It is alone in its folder, because the folder is on the user's path."""

import importlib.util
import os
import sys

# The user's environment may hold no migrate_ddp, or another version of it.
PACKAGE_ALIAS = "_migrate_ddp_virtual_gpu"
FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load_package() -> None:
    package_file = os.path.join(os.path.dirname(FOLDER), "__init__.py")
    spec = importlib.util.spec_from_file_location(PACKAGE_ALIAS, package_file)
    assert spec is not None and spec.loader is not None
    package = sys.modules[PACKAGE_ALIAS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if PACKAGE_ALIAS not in sys.modules:
    _load_package()
    importlib.import_module(PACKAGE_ALIAS + ".activation").activate()
    importlib.import_module(PACKAGE_ALIAS + ".patching").run_shadowed_sitecustomize(FOLDER)
