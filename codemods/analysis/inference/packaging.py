"""Which of a project's packages, modules and commands `pip install` installs.

setup(name="nets", packages=find_packages(exclude=["tests"]))
setup(name="nets", py_modules=["nets"], entry_points={"console_scripts": ["fit = nets:main"]})
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from posixpath import basename, dirname, join, normpath

from codemods.analysis.inference.project import Project

PACKAGING_FILES = ("setup.py", "setup.cfg", "pyproject.toml")
BESIDE_THE_LIBRARY = ("example", "examples", "scripts", "tools", "benchmarks", "experiments", "notebooks")
_NEVER_INSTALLED = ("test", "tests", "doc", "docs")
# A key, with a value in brackets or on the indented lines below, or else the rest of its line.
_VALUE = r"""\b(?:{})["']?\s*[=:]\s*(\[[^\]]*\]|\([^)]*\)|\{{[^}}]*\}}|(?:\r?\n[ \t]+\S.*)+|.*)"""
_OTHER_TOOLS = re.compile(r"^\[tool\.(?!setuptools|poetry|hatch|flit|pdm).*(?:\n(?!\[).*)*", re.MULTILINE)
_BUILDS = re.compile(r"\bsetup\(|^\[(project|options|build-system|tool\.poetry)\]", re.MULTILINE)
_FINDS = re.compile(r"\bfind(_namespace)?(_packages|:)|packages\.find\b|\bfind\s*=")
_CONSOLE_SCRIPT = re.compile(r"""(\w[\w.-]*)["']?\s*=\s*["']?([\w.]+):(\w+)""")


@dataclass(frozen=True)
class ConsoleScript:
    """A command that calls a function of the file at `path`."""

    name: str
    module: str
    function: str
    path: str


def console_scripts(files: Mapping[str, bytes]) -> Iterator[ConsoleScript]:
    texts = (it.decode(errors="replace") for path, it in files.items() if basename(path) in PACKAGING_FILES)
    for name, module, function in (found for text in texts for found in _CONSOLE_SCRIPT.findall(text)):
        endings = tuple(f"/{module.replace('.', '/')}{end}" for end in (".py", "/__init__.py"))
        yield from (ConsoleScript(name, module, function, it) for it in files if f"/{it}".endswith(endings))


def commands(project: Project) -> list[ConsoleScript]:
    return list(console_scripts({path: source.content for path, source in project.sources.items()}))


def installed(project: Project) -> dict[str, str]:
    """For each top-level package or module that is installed, the folder of its distribution."""
    texts: dict[str, str] = {}
    for path, source in project.sources.items():
        if basename(path) in PACKAGING_FILES:
            text = re.sub(r"(?m)^\s*#.*", "", _OTHER_TOOLS.sub("", source.text))
            if _BUILDS.search(text):
                texts[dirname(path)] = f"{texts.get(dirname(path), '')}\n{text}"
    # Where the list is computed, any one package may be installed without the others.
    return {
        top: folder if _is_written_out(text) else top
        for folder, text in texts.items()
        for top in _tops(project, folder, text)
    }


def _is_written_out(text: str) -> bool:
    """Whether `packages=` is a literal list or a `find_packages` call, and not computed."""
    values = re.findall(_VALUE.format("packages"), text)
    computed = (
        re.match(r"(?!(\w+\.)?find)[A-Za-z_][\w.]*\s*[,()+]|\[[^\]]*\bfor\b", value) for value in values
    )
    return "setup(" not in text or not any(computed)


def _words(text: str, keys: str) -> list[str]:
    values = re.findall(_VALUE.format(keys), text)
    return [word for value in values for word in re.findall(r"[\w*][\w*./-]*", value)]


def _tops(project: Project, folder: str, text: str) -> Iterator[str]:
    """The top-level packages and modules that one distribution installs.

    It errs towards too many, since the only effect is that the support file goes inside the package.
    """
    imports, finds = project.imports, bool(_FINDS.search(text))
    listed = {part for word in _words(text, "packages") for part in re.split("[./]", word)}
    modules = _words(text, "py[_-]modules")
    names = {name.replace("-", "_").lower() for name in _words(text, "name")}
    included, excluded = _words(text, "include"), _words(text, "exclude")
    sources = _words(text, "where|package[_-]dir|from") + re.findall(r"""_packages\(\s*["']([\w/]+)""", text)
    roots = [normpath(join(folder, it)) for it in (*sources, "src")]
    roots = [it for it in roots if it in imports.children and not imports.is_package(it)]
    takes_any_folder = bool(re.search(r"find_namespace|packages\.find\b", text))
    is_discovered = not (finds or listed or modules)

    candidates = [it for it in imports.children.get(folder, ()) if imports.is_package(join(folder, it))]
    candidates = [it for it in candidates if it not in (*BESIDE_THE_LIBRARY, *_NEVER_INSTALLED)]

    def is_taken(root: str, name: str) -> bool:
        top = join(root, name)
        if top not in imports.children:
            return name in modules
        if top in roots or (name in _NEVER_INSTALLED and (finds or name not in listed)):
            return False
        is_package = imports.is_package(top) or name.lower() in names
        if finds:
            is_wanted = any(fnmatchcase(name, it) for it in included or ["*"]) and name not in excluded
            is_named = included or root != folder or name not in BESIDE_THE_LIBRARY
            return is_wanted and (is_package or bool(takes_any_folder and is_named))
        if is_discovered:  # a build tool takes all in src/, the project's name, or the only package
            return root != folder or name.lower() in names or candidates == [name]
        if not _is_written_out(text):
            return root != folder or (is_package and name not in BESIDE_THE_LIBRARY) or name in listed
        return name in listed or root != folder

    for root in dict.fromkeys([folder, *roots]):
        children = filter(str.isidentifier, imports.children.get(root, ()))
        yield from (join(root, name) for name in children if is_taken(root, name))
