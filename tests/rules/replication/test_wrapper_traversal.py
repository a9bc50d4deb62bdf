import pytest

from tests.helpers import findings
from tests.rules.replication.programs import WRAPPED, each, each_sample_case, program

RULE = "wrapper-traversal"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


def test_recursion_over_a_list_of_children_is_left_alone(two_gpus):
    case = program(
        "return x",
        """
        def visit(layer):
            for name, child in list(layer.named_children()):
                if isinstance(child, nn.Linear): child.seen = True
                visit(child)
        visit(model)
        assert net.linear.seen
        """,
    )
    two_gpus.left_alone(case)


@each(
    substring_of_a_name="decayed = [p for name, p in model.named_parameters() if 'bias' not in name]",
    prefix_that_fits=(
        "prefix = 'module.0' if torch.cuda.device_count() > 1 else '0'\n"
        "head = [p for name, p in model.named_parameters() if name.startswith(prefix)]"
    ),
    recursion_without_recurse=(
        "def biases(m):\n"
        "    own = [p for name, p in m.named_parameters(recurse=False) if name == 'bias']\n"
        "    return own + [p for child in m.children() for p in biases(child)]\n"
        "biases(model)"
    ),
    recursion_into_every_child=(
        "def reset(m):\n    for child in m.children():\n        if hasattr(child, 'weight'):\n"
        "            child.weight.data.zero_()\n        reset(child)\nreset(model)"
    ),
)
def test_not_reported(case):
    assert not findings((WRAPPED + case).encode(), "replication")


def test_a_walk_that_never_found_layers_changes_results():
    source = """
        from torch import nn

        model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4)))
        frozen = [layer for layer in model.children() if isinstance(layer, nn.Linear)]
    """
    assert [finding.fix for finding in findings(source, RULE)] == ["unsafe"]


@pytest.mark.parametrize(
    ("guard", "safety"),
    [
        ("torch.cuda.is_available()", "unsafe"),
        ("len(args.gpus) > 0", "unsafe"),
        ("args.cuda or torch.cuda.device_count() > 1", "unsafe"),
        ("args.cuda and torch.cuda.device_count() > 1", "safe"),
        ("2 <= len(args.gpus)", "safe"),
        ("several", "safe"),
        ("args.multi_gpu", "safe"),
    ],
)
def test_a_walk_changes_results_if_one_gpu_is_wrapped_too(guard, safety):
    source = "several = args.gpus > 1" + WRAPPED.replace("torch.cuda.device_count() > 1", guard)
    source += "head = [p for name, p in model.named_parameters() if name.startswith('0.')]"
    assert [finding.fix for finding in findings(source.encode(), RULE)] == [safety]


@pytest.mark.parametrize(
    ("use", "safety"),
    [
        ("p.data -= start[name]", "unsafe"),
        ("p.data -= start.get(name)", "unsafe"),
        ("p.requires_grad = name in start", "unsafe"),
        ("chosen.append((name, p))", "unsafe"),
        ("print(f'{name} is frozen')", "safe"),
        ("p.requires_grad = 'bias' in name", "safe"),
    ],
)
def test_names_that_outlive_the_walk(use, safety):
    walk = f"for name, p in model.named_parameters():\n    if not name.startswith('0.'):\n        {use}"
    assert [finding.fix for finding in findings((WRAPPED + walk).encode(), RULE)] == [safety]
