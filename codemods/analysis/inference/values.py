"""What an expression can hold. Inference answers with a set of these.

Their hashes come from the source, and never from an address or Python's string hash. Inference has a budget,
so the order in which it walks a set can decide its answer, which must be the same in every run.
"""

import ast
import zlib
from dataclasses import dataclass
from typing import Any, Literal

from codemods.analysis.source.syntax import Callable


def _of_node(node: Any) -> int:
    return node.lineno * 1009 + node.col_offset if node else 0


def _of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


@dataclass(frozen=True, eq=False)
class Unknown:
    """Any value: inference lost track. A set with this in it is incomplete."""

    def __hash__(self) -> int:
        return 0


@dataclass(frozen=True)
class Plain:
    """A Python or NumPy value with no tensor in it. `text` is a string, or its known beginning."""

    kind: Literal["number", "string", "none", "array", "other"]
    text: str = ""

    def __hash__(self) -> int:
        return _of_text(self.kind + self.text)


@dataclass(frozen=True)
class Tensor:
    shape: Literal["scalar", "sized", "unknown"] = "unknown"
    role: Literal["constant", "parameter", "trainable"] = "constant"
    """"parameter" is an nn.Parameter, and "trainable" any other tensor known to require a gradient."""
    on_host: bool = False
    """Made on the CPU and not moved since."""
    is_vector: bool = False
    """Known to have one dimension, so that its items have none."""
    maker: ast.Call | None = None
    """The call to nn.Parameter, for a parameter that the project makes itself."""

    def __hash__(self) -> int:
        return hash((len(self.shape), self.on_host, _of_node(self.maker)))


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "current", "fixed", "unknown"]
    """`current` is a bare "cuda", which means whichever GPU the caller is on."""

    def __hash__(self) -> int:
        return len(self.kind)


@dataclass(frozen=True)
class External:
    """Something from outside the project, such as `torch.nn.Linear`, `open` or `pathlib.Path().mkdir`."""

    name: str

    def __hash__(self) -> int:
        return _of_text(self.name)


@dataclass(frozen=True)
class Made:
    """What a call to something external returned, such as a `torch.nn.Linear` layer."""

    name: str
    call: ast.Call

    def __hash__(self) -> int:
        return _of_node(self.call)


@dataclass(frozen=True)
class Namespace:
    """A module or package of the project."""

    location: str

    def __hash__(self) -> int:
        return _of_text(self.location)


@dataclass(frozen=True)
class Class:
    node: ast.ClassDef

    def __hash__(self) -> int:
        return _of_node(self.node)


@dataclass(frozen=True)
class Instance:
    """An instance of one of the project's classes. If `call` is None, it may be of a subclass."""

    cls: ast.ClassDef
    call: ast.Call | None = None

    def __hash__(self) -> int:
        return _of_node(self.cls) ^ _of_node(self.call)


@dataclass(frozen=True)
class Function:
    node: Callable
    bound: bool = False

    def __hash__(self) -> int:
        return _of_node(self.node)


@dataclass(frozen=True)
class Container:
    """A list, tuple, dict or set, identified by the expression that made it. A record has named fields."""

    kind: Literal["list", "tuple", "dict", "set", "record"]
    node: ast.expr

    def __hash__(self) -> int:
        return _of_node(self.node)


@dataclass(frozen=True)
class Stream:
    """An iterable whose items are known, such as `parameters()`."""

    items: "Values"


@dataclass(frozen=True)
class Row:
    """A tuple whose columns are known, such as an item of `zip`."""

    columns: "tuple[Values, ...]"


Value = (
    Unknown
    | Plain
    | Tensor
    | Device
    | External
    | Made
    | Namespace
    | Class
    | Instance
    | Function
    | Container
    | Stream
    | Row
)
Values = frozenset[Value]


def one(value: Value) -> Values:
    return frozenset((value,))


UNKNOWN = Unknown()
NONE = Plain("none")
NUMBER = Plain("number")
NOTHING: Values = frozenset()
ANYTHING = one(UNKNOWN)
