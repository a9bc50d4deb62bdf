"""What `pip install` takes from a project.

setup(name="nets", packages=find_packages(exclude=["tests"]))
setup(name="nets", py_modules=["nets"])
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from posixpath import basename, dirname, join, normpath

from codemods.analysis.project import Project

PACKAGING_FILES = ("setup.py", "setup.cfg", "pyproject.toml")
_NOT_THE_LIBRARY = ("test", "tests", "docs", "doc", "example", "examples", "scripts", "tools", "benchmarks")
# A key, with a value in brackets or on the indented lines below, or else the rest of its line.
_VALUE = r"""\b(?:{})["']?\s*[=:]\s*(\[[^\]]*\]|\([^)]*\)|\{{[^}}]*\}}|(?:\r?\n[ \t]+\S.*)+|.*)"""
_OTHER_TOOLS = re.compile(r"^\[tool\.(?!setuptools|poetry|hatch|flit|pdm).*(?:\n(?!\[).*)*", re.MULTILINE)
_BUILDS = re.compile(r"\bsetup\(|^\[(project|options|build-system|tool\.poetry)\]", re.MULTILINE)
_FINDS = re.compile(r"\bfind(_namespace)?(_packages|:)|packages\.find\b|\bfind\s*=")


def installed(project: Project) -> dict[str, str]:
    """By the location of each top-level package or module that is installed, the folder that installs it."""
    texts: dict[str, str] = {}
    for path, source in project.sources.items():
        if basename(path) in PACKAGING_FILES:
            text = re.sub(r"(?m)^\s*#.*", "", _OTHER_TOOLS.sub("", source.text))
            if _BUILDS.search(text):
                texts[dirname(path)] = f"{texts.get(dirname(path), '')}\n{text}"
    return {top: folder for folder, text in texts.items() for top in _tops(project, folder, text)}


def _words(text: str, keys: str) -> list[str]:
    values = re.findall(_VALUE.format(keys), text)
    return [word for value in values for word in re.findall(r"[\w*][\w*./-]*", value)]


def _tops(project: Project, folder: str, text: str) -> Iterator[str]:
    imports, finds = project.imports, bool(_FINDS.search(text))
    listed = {part for word in _words(text, "packages") for part in re.split("[./]", word)}
    modules = _words(text, "py[_-]modules")
    names = {name.replace("-", "_").lower() for name in _words(text, "name")}
    included, excluded = _words(text, "include") or ["*"], _words(text, "exclude")
    sources = _words(text, "where|package[_-]dir|from") + re.findall(r"""_packages\(\s*["']([\w/]+)""", text)
    roots = [normpath(join(folder, it)) for it in (*sources, "src")]
    roots = [it for it in roots if it in imports.children and not imports.is_package(it)]
    for root in dict.fromkeys([folder, *roots]):
        for name in filter(str.isidentifier, imports.children.get(root, ())):
            top = join(root, name)
            if top not in imports.children:
                is_taken = name in modules
            elif top in roots:
                is_taken = False
            elif finds:
                is_wanted = any(fnmatchcase(name, it) for it in included) and name not in excluded
                is_taken = is_wanted and (imports.is_package(top) or name.lower() in names)
            else:  # with no list, a build tool takes the package of the project's name, or all in src/
                is_taken = name in listed or name.lower() in names or root != folder
            if is_taken and (name not in _NOT_THE_LIBRARY or (name in listed and not finds)):
                yield top
