"""Every float32 operator in torch's OpInfo database runs on a virtual GPU, forward and backward."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

DEVICE = "cuda:1"
SAMPLES_PER_OPERATOR = 3


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def misplaced_results(operator, sample):
    inputs = tensors_in(sample.input, sample.args, sample.kwargs)
    outputs = tensors_in(operator(sample.input, *sample.args, **sample.kwargs))
    expected = sample.kwargs.get("device") or (DEVICE if any(tensor.is_cuda for tensor in inputs) else None)
    wrong = [output.device for output in outputs if expected and output.device != torch.device(expected)]
    outputs = [output for output in outputs if output.requires_grad and output.layout == torch.strided]
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if outputs and inputs:
        grads = torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)), allow_unused=True)
        for position, grad in enumerate(grads):
            if grad is not None and grad.device != inputs[position].device:
                wrong.append(grad.device)
    return wrong


# The jiterator compiles CUDA source code.
OPERATORS = [op for op in op_db if torch.float32 in op.dtypes and "jiterator" not in op.name]


@pytest.mark.parametrize(
    "operator", OPERATORS, ids=lambda operator: f"{operator.name}.{operator.variant_test_name}"
)
def test_operator(operator):
    samples = operator.sample_inputs(DEVICE, torch.float32, requires_grad=operator.supports_autograd)
    for sample in itertools.islice(samples, SAMPLES_PER_OPERATOR):
        assert misplaced_results(operator, sample) == []
