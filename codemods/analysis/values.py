"""What an expression can hold. Inference answers with a set of these."""

import ast
from dataclasses import dataclass
from typing import Literal

from codemods.analysis.syntax import Callable


@dataclass(frozen=True, eq=False)
class Unknown:
    """Anything: the index lost track."""


@dataclass(frozen=True)
class Plain:
    """A Python or NumPy value with no tensor in it. `text` is a string, or its known beginning."""

    kind: Literal["number", "string", "none", "array", "other"]
    text: str = ""


@dataclass(frozen=True)
class Tensor:
    shape: Literal["scalar", "sized", "unknown"] = "unknown"
    role: Literal["constant", "parameter", "trainable"] = "constant"
    """A parameter is an nn.Parameter; a trainable is any other tensor known to require a gradient."""
    on_host: bool = False
    """Made on the CPU and not moved since."""
    is_vector: bool = False
    """Known to have one dimension, so that its items have none."""
    maker: ast.Call | None = None
    """The call to nn.Parameter, for a parameter that the project makes itself."""


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "current", "fixed", "unknown"]
    """`current` is a bare "cuda", which means whichever GPU the caller is on."""


@dataclass(frozen=True)
class External:
    """Something from outside the project, such as `torch.nn.Linear`, `open` or `pathlib.Path().mkdir`."""

    name: str


@dataclass(frozen=True)
class Made:
    """What a call to something external returned, such as a `torch.nn.Linear` layer."""

    name: str
    call: ast.Call


@dataclass(frozen=True)
class Namespace:
    """A module or package of the project."""

    location: str


@dataclass(frozen=True)
class Class:
    node: ast.ClassDef


@dataclass(frozen=True)
class Instance:
    """An object of one of the project's classes. Without its `call`, it may be of a subclass."""

    cls: ast.ClassDef
    call: ast.Call | None = None


@dataclass(frozen=True)
class Function:
    node: Callable
    bound: bool = False


@dataclass(frozen=True)
class Container:
    """A mutable or literal collection, known by the expression that made it. A record has named fields."""

    kind: Literal["list", "tuple", "dict", "set", "record"]
    node: ast.expr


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
