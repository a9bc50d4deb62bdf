"""Completes a documented command: fills its placeholders, adds what is required and asks for the GPUs."""

import os
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from migrate_ddp.verify.training.finding.options import Option

HAS_STAND_IN = re.compile(r"cifar|mnist|(?<![a-z])c10", re.I)
"""Small data sets, for which a run needs no files."""
PLACEHOLDER = re.compile(
    r"<[^<>]+>|\[[A-Za-z][\w/.-]*\]|\$?\{[A-Za-z_][\w/.-]*\}|\$\(.*|`.*|\$\{.*\}|\$\w+"
    r"|^(?i:.*(?:path[/_-]?to|your[/_-]).*)$"
    r"|^(?:[A-Z]+_?)?(?:PATH|DIR|ROOT|FOLDER|FILE)(?:_[A-Z_]+)?$"
)
_CONFIGURATION = (".yaml", ".yml", ".json", ".toml")
_GPU_COUNT = re.compile(r"n(um)?_?gpus?|gpus?_?(num|count)", re.I)
_GPU_LIST = re.compile(r"(gpu|device|cuda)s?(_?(ids?|idx|list|(visible_)?devices?))?", re.I)
_GPU_SWITCH = re.compile(r"(use_?)?(cuda|gpus?|m(ulti)?_?gpus?|(data_?)?parallel)", re.I)
_NO_GPU = re.compile(r"(use_)?cpu|(no|disable)_?(cuda|gpu)", re.I)
_BATCH_SIZE = re.compile(r"(train_)?batch_?size", re.I)


@dataclass
class _Given:
    flag: str
    """Empty for positional arguments."""
    values: list[str]
    option: Option | None = None

    @property
    def words(self) -> list[str]:
        if self.flag.endswith("="):
            return [self.flag + self.values[0], *self.values[1:]]
        return [self.flag] * bool(self.flag) + self.values


class Arguments:
    def __init__(self, words: Sequence[str], options: Sequence[Option], files: Collection[str]) -> None:
        """`files` are the project's, by their paths from the folder in which the command runs."""
        self._options, self._files = options, files
        self._given = [_Given("", [])]
        self.invented = 0
        """How many values had to be made up."""
        for word in words:
            if named := re.fullmatch(r"(--?[A-Za-z][\w.-]*)(?:(=)(.*))?", word):
                option = next((it for it in options if named[1] in it.flags), None)
                self._given.append(_Given(named[1] + (named[2] or ""), [named[3]] * bool(named[2]), option))
                continue
            last = self._given[-1]
            if last.option and not last.option.setting("nargs") and (last.values or last.option.is_switch):
                self._given.append(_Given("", []))
            self._given[-1].values.append(word)

    @property
    def words(self) -> list[str]:
        return [word for given in self._given for word in given.words]

    def fill_placeholders(self) -> None:
        """An option with a default falls back on it."""
        for given in list(self._given):
            option = given.option
            given.values = [_marked(value, option) for value in given.values]
            if not any(map(PLACEHOLDER.search, given.values)):
                continue
            has_default = option and option.setting("default") is not None
            is_optional = (
                option and not option.is_required and not re.search("data|root|dir|conf|cfg", option.name)
            )
            if (has_default or is_optional) and not self._matching_file(given.values[0]):
                self._given.remove(given)
            else:
                given.values = [self._filled(value, option) for value in given.values]

    def add_required(self) -> None:
        positional = [it for it in self._options if it.is_required and not it.flags]
        count = sum(len(it.values) for it in self._given if not it.flag)
        self._given[0].values += [self._filled(f"<{it.name}>", it) for it in positional[count:]]
        for option in self._options:
            if option.flags and option.is_required and not self._values(option):
                self._set(option, self._filled(f"<{option.name}>", option))

    def use_gpus(self, gpus: int, switching_on: Collection[str], code: str) -> None:
        indices = list(map(str, range(gpus)))
        for option in (it for it in self._options if it.flags):
            name, current = option.name, " ".join(self._values(option)) or str(option.setting("default"))
            is_wanted = name in switching_on or _GPU_SWITCH.fullmatch(name)
            if option.is_switch:
                if _NO_GPU.fullmatch(name) or (is_wanted and option.setting("action") == "store_false"):
                    self._drop(option)
                elif is_wanted and option.setting("action") == "store_true":
                    self._set(option)
            elif is_wanted and current.lower() == "false":
                self._set(option, "True")
            elif _GPU_COUNT.fullmatch(name) or (name == "gpus" and option.type == "int" and _is_one(option)):
                self._set(option, str(gpus))
            elif _GPU_LIST.fullmatch(name) and not _is_one(option):
                self._set(option, *indices)
            elif _GPU_LIST.fullmatch(name) and option.type != "int" and _takes_a_list(name, current, code):
                self._set(option, ",".join(indices))
            elif _BATCH_SIZE.fullmatch(name) and current.isdecimal() and int(current) < 2 * gpus:
                # One sample on a GPU breaks BatchNorm1d, and the gradient of torch's InstanceNorm on a CPU.
                self._set(option, str(2 * gpus))

    def _values(self, option: Option) -> list[str]:
        return [value for given in self._given if given.option == option for value in given.values]

    def _drop(self, option: Option) -> None:
        self._given = [given for given in self._given if given.option != option]

    def _set(self, option: Option, *values: str) -> None:
        self._drop(option)
        self._given.append(_Given(option.flag, list(values), option))

    def _filled(self, value: str, option: Option | None) -> str:
        if not PLACEHOLDER.search(value):
            return value
        if option and option.choices:
            return min(option.choices, key=lambda choice: not HAS_STAND_IN.search(choice))
        is_configuration = option and re.search("conf|cfg", option.name) and "." not in value
        patterns = [f"<file>{end}" for end in _CONFIGURATION] if is_configuration else [value]
        if file := next(filter(None, map(self._matching_file, patterns)), ""):
            return file
        self.invented += 1
        if option and option.type in ("int", "float"):
            return "1"
        # A relative path, so that a script can also write there.
        return re.sub(r"[^\w.]+", "-", value).strip("-.").upper() or "VALUE"

    def _matching_file(self, value: str) -> str:
        """`{DATASET}.yml` stands for a committed file. Without a folder, the script may add one itself."""
        pattern = PLACEHOLDER.sub("*", re.sub("(?i)your[_-]", "*", value))
        if not pattern.endswith(_CONFIGURATION):
            return ""
        found = [path for path in self._files if fnmatchcase(path, pattern) and not path.startswith(".")]
        best = min(found, key=_unlikeliness, default="")
        return best if "/" in value or value.startswith("<file>") else posixpath.basename(best)


def _marked(value: str, option: Option | None) -> str:
    """`--gpus GPUS` and a path on the author's machine are placeholders too."""
    if value.startswith(("/", "~/")):
        path = os.path.expanduser(value)
        return path if os.path.exists(path) else f"<{posixpath.basename(value.rstrip('/'))}>"
    return f"<{value}>" if option and value == option.name.upper() else value


def _unlikeliness(configuration: str) -> tuple[int, ...]:
    is_for_tests = bool(re.search("test|eval", configuration))
    return (
        is_for_tests,
        not HAS_STAND_IN.search(configuration),
        "conf" not in configuration,
        len(configuration),
    )


def _is_one(option: Option) -> bool:
    return option.setting("nargs") in (None, "?")


def _takes_a_list(name: str, value: str, code: str) -> bool:
    """`--gpu 0` may become `0,1` if the script splits it or gives it to CUDA_VISIBLE_DEVICES."""
    if re.search(rf"\b{re.escape(name)}\b.*\.split\(|CUDA_VISIBLE_DEVICES.*\b{re.escape(name)}\b", code):
        return bool(re.fullmatch(r"[-\d, ]*|None", value))
    return bool(re.fullmatch(r"\d+(, *\d+)+", value) or (value.isdecimal() and name.endswith("s")))
