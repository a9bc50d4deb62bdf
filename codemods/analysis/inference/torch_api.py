"""What torch's functions and methods return, and what its classes are called.

torch.zeros(3)         # a vector on the CPU
x.mean(), x.item()     # a scalar tensor, a number
"""

import ast
import re
from dataclasses import replace
from functools import cache
from typing import Literal

from codemods.analysis.inference.values import (
    NONE,
    NUMBER,
    UNKNOWN,
    Device,
    Plain,
    Stream,
    Tensor,
    Value,
    Values,
    one,
)
from codemods.analysis.source.syntax import argument, is_constant, keyword, last_name, string


@cache
def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MODULE = "torch.nn.Module"
DATA_PARALLEL = "torch.nn.DataParallel"
DISTRIBUTED = "torch.nn.parallel.DistributedDataParallel"
SYNCHRONIZED = "ddp_support.synchronized"
VARIABLE = "torch.autograd.Variable"
WRAPPERS = frozenset(
    {
        DATA_PARALLEL,
        DISTRIBUTED,
        "ddp_support.parallelize",
        "ddp_support.parallelize_rebinding",
        "ddp_support.DataParallel",
        SYNCHRONIZED,
    }
)
LAYER_CONTAINERS = frozenset(f"torch.nn.{name}" for name in ("Sequential", "ModuleList", "ModuleDict"))
PARAMETER_CONTAINERS = frozenset({"torch.nn.ParameterList", "torch.nn.ParameterDict"})
REGISTRATIONS = ("register_buffer", "register_parameter", "add_module")
MODULE_CONVERSIONS = words("to cuda cpu float double half bfloat16 type train eval apply requires_grad_")
"""Methods of a module that return the module."""
MODULE_ATTRIBUTES = MODULE_CONVERSIONS | words(
    """add_module buffers children compile extra_repr forward get_buffer get_parameter get_submodule
    load_state_dict modules named_buffers named_children named_modules named_parameters parameters
    share_memory state_dict to_empty training zero_grad _apply _buffers _modules _parameters _get_name"""
)
FACTORIES = words(
    """arange as_tensor bartlett_window blackman_window empty eye full hamming_window hann_window
    kaiser_window linspace logspace ones rand randint randn randperm tensor zeros"""
)
"""Functions that make a tensor on the CPU unless they are given `device=`."""
LEGACY_FACTORY = re.compile(r"torch\.(cuda\.)?(\w*Tensor|from_numpy)$")
MOVES = words("to cuda type_as type")
METADATA = words("shape dtype ndim size dim numel nelement ndimension stride is_cuda requires_grad device")
READOUTS = words("item tolist numpy")

_STATEFUL_LAYER = re.compile(
    r"Linear|Bilinear|Conv|BatchNorm|GroupNorm|LayerNorm|RMSNorm|Embedding|RNN|LSTM|GRU|PReLU|Attention|Transformer"
)
_WEIGHTED_LOSS = re.compile(r"(CrossEntropy|NLL|BCE\w*|MultiLabelSoftMargin|MultiMargin|Weighted)Loss")
_NOT_TENSORS = re.compile(
    r"(is_|get_|set_|use_|[A-Z_]).*|(load|save|compile|seed|manual_seed|initial_seed|no_grad|enable_grad|"
    r"inference_mode|autocast|numel|finfo|iinfo|equal|allclose|typename|result_type|promote_types|vmap|"
    r"calculate_gain|broadcast_shapes)$"
)
_TENSOR_NAMESPACES = {"torch", "torch.nn.functional", "torch.nn.init", "torch.fft", "torch.linalg"}
_VECTORS = words("arange linspace logspace randperm")
_SEVERAL = words("split chunk unbind meshgrid sort topk svd qr eig eigh kthvalue mode broadcast_tensors")
_REDUCTIONS = words("sum mean max min norm std var prod median dot trace dist argmax argmin any all")
_SAME_SHAPE = words(
    """abs abs_ bool clamp clamp_ clone contiguous cpu cuda detach double exp float half int log long neg
    relu requires_grad_ sigmoid sqrt tanh to type type_as"""
)
_ARITHMETIC = words("add add_ sub sub_ mul mul_ div div_ pow pow_")
_ADD_A_DIMENSION = words("cat stack unsqueeze flatten expand repeat permute transpose")
_TENSOR_ONLY = words("unsqueeze detach permute contiguous expand_as type_as new_zeros new_ones masked_fill")
_OTHER_TYPE = re.compile(r"dtype|double|half|numpy|np\.|float(16|64)", re.IGNORECASE)
_LOSS = re.compile(r"(_loss|Loss|cross_entropy(_with_logits)?|kl_div)$")


@cache
def canonical(name: str) -> str:
    """One spelling for what torch exports under several paths."""
    if not name.startswith("torch."):
        return name
    name = re.sub(r"^torch\.nn\.(modules(\.[a-z_]+)?|parameter)\.(?=[A-Z])", "torch.nn.", name)
    name = re.sub(r"^torch\.nn\.parallel\.(data_parallel\.)?DataParallel\b", DATA_PARALLEL, name)
    return re.sub(r"^(torch\.(nn\.parallel|utils\.data|autograd))\.[a-z_]+\.(?=[A-Z])", r"\1.", name)


@cache
def is_layer(name: str) -> bool:
    """Whether calling this external name makes an nn.Module."""
    if name.startswith("torch.nn."):
        return bool(re.fullmatch(r"torch\.nn\.(?!(Parameter|Buffer)$)[A-Z]\w*", name)) or name in WRAPPERS
    return name in WRAPPERS or bool(re.fullmatch(r"torchvision\.models\.[\w.]+|timm\.create_model", name))


def own_buffers(name: str) -> frozenset[str]:
    """The buffers that an external layer registers, and that a subclass may assign to."""
    if _WEIGHTED_LOSS.search(name):
        return words("weight pos_weight" if "WithLogits" in name else "weight")
    is_tracked = "BatchNorm" in name or "InstanceNorm" in name
    return words("running_mean running_var num_batches_tracked" if is_tracked else "")


def has_weights(name: str) -> bool:
    """Whether an external layer has parameters of its own."""
    return (
        name == MODULE
        or not name.startswith("torch.nn.")
        or bool(_STATEFUL_LAYER.search(name) and "Loss" not in name)
    )


def device(value: Value) -> Device:
    """The device that a value names when it is passed as one."""
    match value:
        case Device():
            return value
        case Plain("string", "cuda"):
            return Device("current")
        case Plain("string", "cpu") | Plain("none"):
            return Device("cpu")
        case Plain("number"):
            return Device("fixed")
        case Plain("string", text) if text.startswith("cuda"):
            return Device("fixed")
    return Device("unknown")


def combined(left: Value, right: Value) -> Tensor:
    """The result of arithmetic in which at least one side is a tensor."""
    tensors = [side for side in (left, right) if isinstance(side, Tensor)]
    shapes = {
        side.shape if isinstance(side, Tensor) else "scalar" if side == NUMBER else ""
        for side in (left, right)
    }
    return Tensor(
        "scalar" if shapes == {"scalar"} else "sized" if "sized" in shapes else "unknown",
        "constant" if all(tensor.role == "constant" for tensor in tensors) else "trainable",
        all(tensor.on_host for tensor in tensors),
    )


def is_loss(name: str) -> bool:
    """Whether a name is that of one of torch's loss functions or classes."""
    return bool(_LOSS.search(name))


def reduces_loss(name: str, call: ast.Call) -> bool:
    """Whether this is a loss function or class that reduces to a scalar, as it does by default."""
    reduction = argument(call, None, "reduction")
    spelled_out = all(word.arg not in (None, "reduce") for word in call.keywords)
    return is_loss(name) and spelled_out and (not reduction or string(reduction) not in (None, "none"))


def function_result(name: str, call: ast.Call, first: Values) -> Value | None:
    """What a torch function returns, if that is tensors. `first` is what its first argument holds."""
    namespace, _, function = name.rpartition(".")
    given = min((value for value in first if isinstance(value, Tensor)), key=_rank, default=None)
    if name == "torch.nn.Parameter":
        return Tensor(given.shape if given else "unknown", "parameter", maker=call)
    if name == VARIABLE:
        shape = given.shape if given and len(first) == 1 else "unknown"
        tensor = Tensor(shape, on_host=bool(given and given.on_host))
    elif LEGACY_FACTORY.match(name):
        tensor = Tensor("sized", on_host=".cuda." not in name and not keyword(call, "device"))
        tensor = replace(tensor, is_vector=_is_flat(call, first))
    elif namespace == "torch" and function in FACTORIES:
        tensor = Tensor(_factory_shape(function, call, first), on_host=not keyword(call, "device"))
        is_flat = _is_flat(call, first) and not (function == "tensor" and first == one(NUMBER))
        tensor = replace(tensor, is_vector=function in _VECTORS or (is_flat and function != "eye"))
    elif namespace not in _TENSOR_NAMESPACES or _NOT_TENSORS.match(function):
        return None
    elif reduces_loss(function, call):
        return Tensor("scalar")
    else:
        source = given if given and len(first) == 1 else Tensor(role=given.role if given else "constant")
        return method_result(source, function, call, skip=1)
    wants_gradient = argument(call, 1 if name == VARIABLE else None, "requires_grad")
    return (
        replace(tensor, role="trainable")
        if wants_gradient and not is_constant(wants_gradient, False)
        else tensor
    )


def _rank(tensor: Tensor) -> tuple[object, ...]:
    """A sort key, so that every run picks the same one of several tensors."""
    return tensor.shape, tensor.role, tensor.on_host, tensor.is_vector


def _is_flat(call: ast.Call, first: Values) -> bool:
    """Whether a factory makes a vector: it is given one size, a list of numbers, or a tensor's shape."""
    takes_data = "ensor" in ast.unparse(call.func).rpartition(".")[2]
    match call.args:
        case [*_, ast.List(elts=[size]) | ast.Tuple(elts=[size])] if not takes_data:
            return not isinstance(size, ast.Starred)
        case [ast.List(elts=items) | ast.Tuple(elts=items)]:
            return takes_data and all(isinstance(item, ast.Constant | ast.UnaryOp) for item in items)
        case [ast.Call(func=ast.Attribute(attr="stride" | "size"), args=[]) | ast.Attribute(attr="shape")]:
            return takes_data
        case [_]:
            return first == one(NUMBER)
    return False


def _factory_shape(function: str, call: ast.Call, first: Values) -> Literal["scalar", "sized", "unknown"]:
    if function in ("tensor", "as_tensor"):
        listed = call.args and isinstance(call.args[0], ast.List | ast.Tuple | ast.ListComp)
        return "scalar" if first == one(NUMBER) else "sized" if listed else "unknown"
    if call.args and isinstance(size := call.args[0], ast.Tuple | ast.List):
        return "sized" if size.elts else "scalar"
    return "sized" if len(call.args) > 1 or first == one(NUMBER) else "unknown"


def method_result(tensor: Tensor, method: str, call: ast.Call, skip: int = 0) -> Value:
    """What a tensor's method returns. For `torch.sum(x, ...)`, `skip=1` leaves out the argument `x`."""
    extra = call.args[skip:]
    if method in METADATA or method in READOUTS or method.startswith(("is_", "register_", "get_")):
        is_number = method in ("item", "dim", "numel") or (method == "size" and extra)
        return NUMBER if is_number else Plain("array" if method == "numpy" else "other")
    if method == "backward":
        return NONE
    if method == "requires_grad_":
        frozen = bool(extra) and is_constant(extra[0], False)
        return (
            tensor
            if tensor.role == "parameter"
            else replace(tensor, role="constant" if frozen else "trainable")
        )
    if tensor.role == "parameter" and _changes_nothing(tensor, method):
        return tensor
    is_constant_now = tensor.role == "constant" or method == "detach" or method.startswith("new")
    result = Tensor(
        role="constant" if is_constant_now or method.endswith("_like") else "trainable",
        on_host=method == "cpu" or (tensor.on_host and not moves(method, call)),
    )
    if method.endswith("_") and tensor.role == "parameter":  # in place, as nn.init works
        return tensor
    if method in _SEVERAL or (method in ("max", "min", "median") and _names_a_dimension(extra, call)):
        return Stream(one(result))
    if method in _REDUCTIONS:
        own_arguments = method in ("norm", "dot", "dist")
        whole = len(extra) <= own_arguments and not any(word.arg != "p" for word in call.keywords)
        is_only_dimension = tensor.is_vector and len(extra) == 1 and not call.keywords
        return replace(result, shape="scalar" if whole or is_only_dimension else "unknown")
    keeps_shape = method.endswith("_") or all(isinstance(arg, ast.Constant) for arg in extra)
    if method in _SAME_SHAPE or (method in _ARITHMETIC and keeps_shape):
        return replace(result, shape=tensor.shape, is_vector=tensor.is_vector)
    if _flattens(method, extra):
        return replace(result, shape="sized", is_vector=True)
    sized = method in _ADD_A_DIMENSION or (method in ("view", "reshape") and len(extra) > 1)
    return replace(
        result, shape="sized" if sized or method.startswith(("conv", "interpolate")) else "unknown"
    )


def _changes_nothing(parameter: Tensor, method: str) -> bool:
    """Whether a method returns the parameter itself, as `float()` does for one made as float32."""
    has_type = parameter.maker is None or _OTHER_TYPE.search(ast.unparse(parameter.maker))
    return method in ("float", "contiguous") and not has_type


def _flattens(method: str, extra: list[ast.expr]) -> bool:
    return method in ("view", "reshape") and [*map(ast.unparse, extra)] == ["-1"]


def _names_a_dimension(extra: list[ast.expr], call: ast.Call) -> bool:
    return bool(keyword(call, "dim")) or any(isinstance(arg, ast.Constant | ast.UnaryOp) for arg in extra)


def is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_")


def moves(method: str, call: ast.Call) -> bool:
    """Whether a method call can change a tensor's device, rather than just its type."""
    if method not in MOVES:
        return False
    if method in ("cuda", "type_as") or keyword(call, "device"):
        return True
    dtype = r"dtype$|\.(b?float\d*|double|half|long|u?int\d*|bool)$"
    return bool(call.args) and not re.search(dtype, ast.unparse(call.args[0]))


def cpu_cast(call: ast.Call) -> str:
    """For `x.type(torch.FloatTensor)`, which also moves `x` to the CPU, the method that only casts it."""
    match call:
        case ast.Call(func=ast.Attribute(attr="type"), args=[ast.Attribute() as kind], keywords=[]):
            found = re.fullmatch(
                r"torch\.(Float|Double|Half|Long|Int|Short|Byte|Bool)Tensor", ast.unparse(kind)
            )
            return found[1].lower() if found else ""
    return ""


def device_argument(call: ast.Call) -> ast.expr | None:
    """What names the device that a call makes a tensor on, or moves it to."""
    method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
    device = argument(call, 0 if method in ("to", "cuda") else None, "device")
    return device if device and (method != "to" or moves(method, call)) else None


def guessed_method_result(method: str, call: ast.Call) -> Values:
    """What a method of an unknown object returns, if only tensors or arrays have that method."""
    if method in _TENSOR_ONLY or (method == "view" and _flattens(method, call.args)):
        return one(method_result(Tensor(), method, call))
    match call.func:
        case ast.Attribute(attr="float", value=ast.Call(func=ast.Attribute(attr=earlier), args=extra)) if (
            _flattens(earlier, extra)
        ):
            return one(Tensor("sized", is_vector=True))
    if method in ("sum", "mean", "norm") and not call.args and not call.keywords:
        return frozenset({Tensor("scalar"), Plain("array")})
    return one(NUMBER if method in ("item", "numel") or (method == "size" and call.args) else UNKNOWN)


def wrapped_argument(call: ast.Call) -> ast.expr | None:
    """The model in a call that makes a wrapper. `ddp.synchronized` takes the original's wrapper first."""
    return argument(call, int(last_name(call.func) == "synchronized"), "module")
