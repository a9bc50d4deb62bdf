"""The commands that may train a converted script, the likeliest first."""

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from codemods.analysis.source.files import Source
from codemods.rules.ddp.scripts.entry_points import EntryPoint, entry_points
from migrate_ddp.project.discovery import Sources
from migrate_ddp.verify.starts.ways import Way, Ways
from migrate_ddp.verify.training.finding import documented, options
from migrate_ddp.verify.training.finding.arguments import HAS_STAND_IN, PLACEHOLDER, Arguments
from migrate_ddp.verify.training.finding.documented import Documented

_MOST = 200  # a folder of experiments may hold thousands of commands
DEFAULTS = "the script's defaults"
_NOT_FROM_SCRATCH = re.compile(
    r"--?(e|eval(uate)?|(only[_-])?test([_-]only)?|sample|help|h|resume\w*|continue_train|restore\w*|ckpt"
    r"|load[_-]?(model|pretrain|checkpoint|weights|from)\w*|use_pretrained|fp16|apex|sync_?bn)",
    re.I,
)
# Any other variable could steer the shell, the loader or Python itself.
_DATA_VARIABLE = re.compile(
    r"(?!LD_|DYLD_|PYTHON|MIGRATE_|GCONV)[A-Z]\w*_(DIR|ROOT|PATH|FOLDER)|DATA\w*", re.ASCII
)
_TORCHVISION_DATA = re.compile(r"\b(ImageFolder|CIFAR10+|MNIST)\(|torchvision(\.| import .*)datasets")
_GENERAL = re.compile(r"data(sets?)?|im(a?ge?)s?|train(ing)?|test|val|configs?|experiments?|scripts|models?")
_FILE = re.compile(r"[\w./+-]+\.(ya?ml|json|toml)")


@dataclass(frozen=True)
class Candidate:
    run: str
    """As `--run` takes it. Every word is quoted."""
    script: str
    source: str


def candidates(
    sources: Sources, documents: Sequence[Source], files: Collection[str], scripts: Collection[str], gpus: int
) -> list[Candidate]:
    """`sources` are the branch's, since the original may not parse. `files` are all committed paths."""
    ways = Ways(sources)
    project = ways.project
    entries = {it.script.path: it for it in entry_points(project) if it.script.path in scripts and it.trains}
    texts = sorted(documents, key=lambda it: ("readme" not in it.path.lower(), it.path.count("/"), it.path))
    installed = {it.name: it.path for entry in entries.values() if (it := ways.console_script(entry.script))}
    given = documented.commands(project, texts, installed)
    found = list(islice((it for it in given if it.script in entries), _MOST))
    found += [Documented(path, DEFAULTS) for path in sorted(entries, key=lambda it: "train" not in it)]
    scripts_by_path = {path: _Script(ways, entry, files, gpus) for path, entry in entries.items()}
    ranked = sorted((scripts_by_path[it.script].completed(it) for it in found), key=lambda it: it[0])
    distinct: dict[str, Candidate] = {}
    for _, candidate in ranked:
        distinct.setdefault(candidate.run, candidate)
    return list(distinct.values())


def _name_parts(text: str) -> list[str]:
    return re.findall("[a-z]{3,}", text.lower())


def _shipped_data(files: Collection[str]) -> set[str]:
    """The words in the names of the committed data sets, such as `omniglot` for `data/omniglot_small`."""
    folders = Counter(tuple(path.split("/")[:2]) for path in files if path.startswith("data"))
    words = (word for folder, count in folders.items() if count >= 20 for word in _name_parts(folder[-1]))
    return {word for word in words if not _GENERAL.fullmatch(word)}


class _Script:
    def __init__(self, ways: Ways, entry: EntryPoint, files: Collection[str], gpus: int) -> None:
        self._ways, self._files, self._gpus = ways.to_start(entry.script.path), files, gpus
        self._options = options.declared(entry)
        self._switches = options.switching_on(ways.project, entry)
        self._code = "\n".join(module.text for module in entry.reach.modules)
        self._shipped = _shipped_data(files)
        self._relative: dict[str, list[str]] = {}

    def completed(self, command: Documented) -> tuple[tuple[int, ...], Candidate]:
        """The candidate, after a key that sorts the likeliest first."""
        way = self._way(command)
        files = self._files_from(way.folder)
        arguments = Arguments(command.words, self._options, files)
        arguments.fill_placeholders()
        arguments.add_required()
        arguments.use_gpus(self._gpus, self._switches, self._code)
        words = arguments.words
        variables = "".join(
            f"{name}={shlex.quote(value)} "
            for name, value in command.variables.items()
            if _DATA_VARIABLE.fullmatch(name) and re.search(f"environ.*{name}|getenv.*{name}", self._code)
            if value.isprintable() and not PLACEHOLDER.search(value)
        )
        run = replace(way, target=(*way.target, *words)).command(["python"], variables)
        named = {posixpath.basename(word) for word in words if _FILE.fullmatch(word)}
        key = (
            any(_NOT_FROM_SCRATCH.fullmatch(word.partition("=")[0]) for word in words),
            bool(re.search("test|eval|demo|infer|predict", posixpath.basename(command.script))),
            len(named - set(map(posixpath.basename, files))) if named else 0,
            not (HAS_STAND_IN.search(run) or self._shipped.intersection(_name_parts(" ".join(words)))),
            not _TORCHVISION_DATA.search(self._code),
            command.source == DEFAULTS,
            arguments.invented > 0,
        )
        return key, Candidate(run, command.script, command.source)

    def _way(self, command: Documented) -> Way:
        """`python train.py` for `src/train.py` runs in `src`."""
        is_local = posixpath.normpath(command.spelling) == posixpath.basename(command.script)
        local = (it for it in self._ways if is_local and it.folder == posixpath.dirname(command.script))
        best = self._ways[0]
        return best if best.roots or best.target[0] == "-m" else next(local, best)

    def _files_from(self, folder: str) -> list[str]:
        if folder not in self._relative:
            inside = (path for path in self._files if not folder or path.startswith(f"{folder}/"))
            small = (path for path in inside if _FILE.fullmatch(path))
            self._relative[folder] = [path[len(folder) + bool(folder) :] for path in small]
        return self._relative[folder]
