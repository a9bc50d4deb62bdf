import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import method_around
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, Container, Plain, Tensor, Values
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.pytorch.lost_state import may_be_replicated
from codemods.analysis.source.syntax import assigned_value, last_name, module_of, parent
from codemods.editing.edits import Code, Edit, Fix, Imported, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.attribute_faults import with_fault
from codemods.rules.replication.helpers.registration import holds_registered

_BOOKKEEPING = ("parameters", "named_parameters", "state_dict", "train")
_NO_KEYS = torch_api.MODULE_ATTRIBUTES | torch_api.words("clear items keys pop update values")
"""`ModuleDict` rejects the names of its own attributes as keys."""


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in with_fault(project, "unregistered"):
        message = (
            f"the layers or parameters in `self.{attribute.name}` are not registered, so they are not "
            "replicated, trained or saved with the module"
        )
        if _is_deliberate(attribute):
            if may_be_replicated(project, attribute.cls):
                yield Diagnosis(
                    attribute.place, f"{message}; that looks intended, so wrap the parts and not this module"
                )
        elif found := _registered(attribute):
            yield Diagnosis(attribute.place, f"{message}; the fix registers them", found)
        else:
            yield Diagnosis(
                attribute.place,
                f"{message}; keep them in an `nn.ModuleList`, `ModuleDict` or `ParameterList`",
            )


def _is_deliberate(attribute: Attribute) -> bool:
    """Whether the layers look unregistered on purpose.

    The signs are a list of one, as in `[teacher]`, or a class that handles them in its own `parameters`,
    `state_dict` or `train`.
    """
    values = map(assigned_value, attribute.stores)
    if any(isinstance(value, ast.List | ast.Tuple) and len(value.elts) == 1 for value in values):
        return not attribute.mutations
    return any(getattr(method_around(node), "name", "") in _BOOKKEEPING for node in attribute.accesses)


def _registered(attribute: Attribute) -> Fix | None:
    project, edits = attribute.project, list[Edit]()
    if holds_registered(attribute):
        return None  # these would be saved under two names
    if attribute.name in torch_api.MODULE_ATTRIBUTES:
        return None  # `self.modules` would be the method again
    for store in attribute.stores:
        value, containers = assigned_value(store), project.infer(store) - {NONE}
        if not containers:
            continue
        if value is None or not (kind := _container_class(attribute, containers)):
            return None
        edits.append(
            replace(value, *_spelled(project, kind, store), *(() if _is_empty(value) else (value,)), ")")
        )
    return fix(*edits, safe=False)


def _container_class(attribute: Attribute, containers: Values) -> str | None:
    """The name of the `nn` container that can hold these items, such as `ModuleList`."""
    project = attribute.project
    kinds = {value.kind if isinstance(value, Container) else None for value in containers}
    items = project.containers.item(containers, None) - {NONE}
    if all(map(project.classes.is_layer, items)):
        prefix = "Module"
    elif all(isinstance(item, Tensor) and item.role == "parameter" for item in items):
        prefix = "Parameter"
    else:
        return None
    if kinds <= {"list", "tuple"}:
        is_added_to = any(isinstance(parent(node), ast.BinOp) for node in attribute.accesses)
        return None if is_added_to else f"{prefix}List"
    if prefix == "Module" and any(
        last_name(parent(node)) in ("get", "setdefault") for node in attribute.accesses
    ):
        return None  # `ModuleDict` lacks these
    return f"{prefix}Dict" if kinds == {"dict"} and _has_string_keys(attribute, containers) else None


def _has_string_keys(attribute: Attribute, containers: Values) -> bool:
    keys: list[ast.expr | None] = []
    for maker in (value.node for value in containers if isinstance(value, Container)):
        keys += (
            maker.keys
            if isinstance(maker, ast.Dict)
            else [maker.key]
            if isinstance(maker, ast.DictComp)
            else []
        )
        uses = map(parent, attribute.project.containers.references(maker))
        keys += [
            use.slice for use in uses if isinstance(use, ast.Subscript) and isinstance(use.ctx, ast.Store)
        ]
    values = attribute.project.inference.union(key for key in keys if key)
    return all(
        isinstance(value, Plain)
        and value.kind == "string"
        and "." not in value.text
        and value.text not in _NO_KEYS
        for value in values
    )


def _is_empty(value: ast.expr) -> bool:
    return ast.unparse(value).rpartition(".")[2] in ("[]", "{}", "list()", "dict()", "OrderedDict()")


def _spelled(project: Project, kind: str, near: ast.AST) -> Code:
    """`nn.ModuleList(` if the file imports `nn`, and `torch.nn.ModuleList(` otherwise."""
    uses = module_of(near).names.get("nn", [])
    if uses and all(project.names(use) == {"torch.nn"} for use in uses):
        return (f"nn.{kind}(",)
    return (Imported("torch"), f".nn.{kind}(")


RULE = Rule(
    name="unregistered-layer",
    group="replication",
    title="Register the layers that are kept in plain containers",
    finds="""Layers or parameters that `forward` uses, in a plain list or dict, and that are registered
        nowhere.""",
    why="""torch does not know of them: they are not moved, replicated, trained or saved with the
        module. Once they are registered they are trained and saved, so results change and old
        checkpoints lack their keys.""",
    error=DEVICE_MISMATCH,
    remedy="""The unsafe fix uses `ModuleList`, `ModuleDict`, `ParameterList` or `ParameterDict`. There is no
        fix for layers that look unregistered on purpose: wrap each of them instead of their owner, as
        [unfit-wrap](unfit-wrap.md) does.""",
    example=Example(
        """
        from torch import nn

        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = [nn.Linear(4, 1) for _ in range(3)]

            def forward(self, x):
                return [head(x) for head in self.heads]
        """,
        """
        from torch import nn

        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = nn.ModuleList([nn.Linear(4, 1) for _ in range(3)])

            def forward(self, x):
                return [head(x) for head in self.heads]
        """,
    ),
    find=find,
)
