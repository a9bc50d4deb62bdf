"""The commands by which a file may be started or imported, the likeliest first."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from posixpath import basename, dirname, relpath

from codemods import engine
from codemods.analysis.inference import packaging
from codemods.analysis.inference.import_paths import ABOVE, ImportPaths, has_relative_import, root_of_top
from codemods.analysis.inference.project import SUPPORT_FILE
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import has_main_guard
from codemods.editing.sites import Site
from codemods.options import Options
from migrate_ddp.project.discovery import Sources
from migrate_ddp.verify.training.command import Command, console_code, without_python


@dataclass(frozen=True)
class Way:
    target: tuple[str, ...]
    """A path, `-m` and a name, `import` and a name, or an installed command."""
    folder: str = ""
    roots: tuple[str, ...] = ()
    """For PYTHONPATH."""
    installed: tuple[str, ...] = ()
    """If given, an import sees these packages and nothing else of the project, as after `pip install`."""
    code: str = ""
    """For an installed command, the Python that it runs."""

    def command(self, program: Sequence[str], variables: str = "") -> str:
        """`variables` are assignments, already quoted, to put in front of the program."""
        move = f"cd {shlex.quote(_as_path(self.folder))} && " if self.folder else ""
        path = ":".join(relpath(root or ".", self.folder or ".") for root in self.roots)
        words = [*(without_python(program) if self.code else program), *self.target]
        if "--" in program and self.target[0] == "-m":  # torchrun must still read `-m` as its own
            words = [*program[:-1], "-m", "--", self.target[1]]
        return move + variables + (f"PYTHONPATH={shlex.quote(path)} " if path else "") + shlex.join(words)

    def uninstalled(self) -> "Way":
        """The same, for torchrun in an environment that lacks the installed command."""
        return replace(self, target=("python", "-c", self.code)) if self.code else self


def _as_path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


class Ways:
    def __init__(self, sources: Sources, run: str = "") -> None:
        self._name = sources.root.name
        self.project = engine.index(sources.files, Options(folder_name=self._name))[0]
        self.loading = self.project.fact(ImportPaths)
        self._run = Command.parse(run, sources.files) if run else None

    def to_start(self, path: str, will_try: bool = False) -> list[Way]:
        """With `will_try`, the plainest way comes first: if it worked before, it must still work."""
        module, loading = self.project.module(path), self.loading
        by_path = Way((_as_path(path),))
        if module is None:
            return [by_path]
        named = loading.named_root(module)
        root = root_of_top(loading.package_top(module)) if named is None else named
        if console := self.console_script(module):
            way = Way((console.name,), code=console_code(console))
            return self._after_the_users(path, [way, replace(way, roots=(root,) * bool(root))])
        if named is not None or has_relative_import(module) or basename(path) == "__main__.py":
            ways = self._with_dash_m(module, root)
            return self._after_the_users(path, ways if has_relative_import(module) else [*ways, by_path])
        tops = [top for _, top in loading.absolute_imports(module)]
        others = tuple(dict.fromkeys(root for root in map(root_of_top, tops) if root != dirname(path)))
        plain = [by_path, Way((_as_path(basename(path)),), dirname(path))]
        helped = [Way(by_path.target, roots=others)] if others else []
        if others and path.startswith(others[0]) and dirname(path) not in map(root_of_top, tops):
            helped = [*self._with_dash_m(module, others[0])[:1], *helped]
        finds_them = all(top in loading.installed or root_of_top(top) == dirname(path) for top in tops)
        finds_them |= any(loading.changes_path(module, statement) for statement in module.tree.body)
        return self._after_the_users(path, [*plain, *helped] if finds_them or will_try else [*helped, *plain])

    def console_script(self, module: Module) -> packaging.ConsoleScript | None:
        """The installed command of a module that does nothing when it is run as a file."""
        own = (it for it in self.project.fact(packaging.commands) if it.path == module.path)
        likeliest = min(own, key=lambda it: "train" not in it.name + it.function, default=None)
        return None if has_main_guard(module) else likeliest

    def _after_the_users(self, path: str, ways: list[Way]) -> list[Way]:
        """`--run` shows how its script is really started."""
        if (run := self._run) and run.script == path:
            words = shlex.split(run.call)
            listed = re.search(r"\bPYTHONPATH=([\w./:-]+)(\s|$)", run.setup)
            roots = tuple(relpath(f"{run.folder}/{it}") for it in listed[1].split(":")) if listed else ()
            folder = "" if run.folder == "." else run.folder
            code = console_code(run.console) if run.console else ""
            ways = [Way(tuple(words[: 1 + (words[0] == "-m")]), folder, roots, code=code), *ways]
        return list(dict.fromkeys(ways))

    def _with_dash_m(self, module: Module, root: str) -> list[Way]:
        target = "-m", self._dotted(module, root).removesuffix(".__main__")
        if root and root != ABOVE and self.loading.distribution(module) is not None:
            return [Way(target), Way(target, roots=(root,))]
        return [Way(target, root)]

    def _dotted(self, module: Module, root: str) -> str:
        location = module.path.removesuffix(".py")
        location = f"{self._name}/{location}" if root == ABOVE else relpath(location, root or ".")
        return location.replace("/", ".").removesuffix(".__init__")

    def to_import(self, module: Module) -> list[list[Way]]:
        """One list for each name that a module is imported by."""
        loading = self.loading
        scripts = self.project.loaders_of([module])
        # A module may count on what its scripts have on sys.path.
        roots = [root for script in scripts for root in sorted(loading.start_roots(script))]
        roots += [root_of_top(top) for it in scripts for _, top in loading.absolute_imports(it)]
        homes = (dirname(path) for path in self.project.sources if basename(path) == SUPPORT_FILE)
        for site in (Site(self.project, home, home) for home in homes):
            started = (it for it in scripts[1:] if loading.start_roots(it))
            roots += [site.root] * any(site.is_seen_when_started(it, len(it.line_starts)) for it in started)
        found = []
        for top in sorted(loading.tops[module]):
            root = root_of_top(top)
            target = "import", self._dotted(module, root)
            ways = [Way(target, roots=tuple(dict.fromkeys([root, *roots])))]
            if top in loading.installed:
                tops = (it for it, folder in loading.installed.items() if folder == loading.installed[top])
                files = tuple(
                    (it or ".") if it in self.project.imports.children else f"{it}.py" for it in tops
                )
                ways.insert(0, Way(target, installed=files))
            found.append(ways)
        return found
