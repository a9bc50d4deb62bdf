"""Finds the matrix products in a file: `@`, `mm`, `matmul` and `spmm`."""

import ast

from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import start

Product = tuple[ast.expr, ast.expr, ast.expr]
"""An operation with its left and right operand."""


@per_file
def matrix_products(module: Module) -> list[Product]:
    found: list[Product] = []
    for call in module.calls("mm", "matmul", "spmm"):
        operands = [getattr(call.func, "value", call.func), *call.args][-2:]
        if call.args:
            found.append((call, operands[0], operands[1]))
    if "@" in module.text:
        found += [(it, it.left, it.right) for it in module.unordered(ast.BinOp) if type(it.op) is ast.MatMult]
    return sorted(found, key=lambda product: start(product[0]))
