import ast

import pytest

from codemods.editing.apply import apply
from codemods.editing.edits import (
    AddArgument,
    Decorate,
    Enclose,
    Imported,
    Insert,
    RemoveArgument,
    Support,
    fix,
    replace,
)
from tests.helpers import project_of


def edit(source, make):
    """Apply the edits that `make` gives for the call of `f`, and return the new bytes."""
    project = project_of(source if isinstance(source, bytes) else source.encode())
    (call,) = [node for node in project.modules[0].nodes(ast.Call) if ast.unparse(node.func) == "f"]
    changed, undone = apply(project, [fix(*make(call))])
    assert not undone
    content = changed["model.py"].content
    return content if isinstance(source, bytes) else content.decode()


def wrap(call):
    return [replace(call, "g(", call, ")")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = f(1)", "x = g(f(1))"),
        ("é = 'ü'; x = f( 1 )  # note\n", "é = 'ü'; x = g(f( 1 ))  # note\n"),
        ("if a:\r\n\tb = (f(1,\r\n\t       2))\r\n", "if a:\r\n\tb = (g(f(1,\r\n\t         2)))\r\n"),
        ("if a:\n  pass\nelif f(): pass\n", "if a:\n  pass\nelif g(f()): pass\n"),
        ("class A:\n  @f()\n  def b(): pass\n", "class A:\n  @g(f())\n  def b(): pass\n"),
        ("a = 1\r\nb = f()\nc = 2\r\n", "a = 1\r\nb = g(f())\nc = 2\r\n"),
        ("a = (1,\n 2); b = f()\n\x0c\nc = 2\n", "a = (1,\n 2); b = g(f())\n\x0c\nc = 2\n"),
        ("if a:\r  b = f()\rc = 2\r", "if a:\r  b = g(f())\rc = 2\r"),
        ("\fb = f()\n", "\fb = g(f())\n"),
        ("if a:\n\f  b = f()\n", "if a:\n\f  b = g(f())\n"),
        ("a = 1; \\\n  b = f(); \\\n  c = 2\n", "a = 1; \\\n  b = g(f()); \\\n  c = 2\n"),
        ("print(f'{f()} {a!r:>3}')\n", "print(f'{g(f())} {a!r:>3}')\n"),
        (b"\xef\xbb\xbfx = f()\n", b"\xef\xbb\xbfx = g(f())\n"),
        (b"# coding: latin-1\nx = '\xe9', f()\n", b"# coding: latin-1\nx = '\xe9', g(f())\n"),
    ],
)
def test_replace_changes_only_the_expression(before, after):
    assert edit(before, wrap) == after


def test_a_comment_in_replaced_code_moves_above_its_statement():
    before = "if a:\n  b = f(c,  # gone\n    [d,  # stays\n     e])\n"
    after = "if a:\n  # gone\n  b = g([d,  # stays\n         e])\n"
    assert edit(before, lambda call: [replace(call, "g(", call.args[1], ")")]) == after


def test_edits_nest():
    def make(call):
        return [replace(call, call.args[1], ".h(", call.args[0], ")"), replace(call.args[0].elts[0], "z")]

    assert edit("f((a, b), c + d)\n", make) == "(c + d).h((z, b))\n"


def test_a_generator_keeps_working_as_a_part():
    assert edit("f(a for a in b)\n", lambda call: [replace(call, "g(1, ", call.args[0], ")")]) == (
        "g(1, (a for a in b))\n"
    )


@pytest.mark.parametrize(
    ("before", "code", "position", "after"),
    [
        ("f()", "k=1", None, "f(k=1)"),
        ("f(a, b=2)", "k", None, "f(a, k, b=2)"),
        ("f(a, b=2)", "k", 0, "f(k, a, b=2)"),
        ("f(a for a in b)", "k=1", None, "f((a for a in b), k=1)"),
        ("f(\n  a,\n  b,\n)", "k=1", None, "f(\n  a,\n  b,\n  k=1,\n)"),
        ("f(\n  a  # why\n)", "k=1", None, "f(\n  a, k=1  # why\n)"),
    ],
)
def test_add_argument(before, code, position, after):
    assert edit(before, lambda call: [AddArgument(call, (code,), position)]) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [("f(a, k=1)", "f(a)"), ("f(k=1, j=2)", "f(j=2)"), ("f(\n  a,\n  k=1,\n)", "f(\n  a,\n)")],
)
def test_remove_argument(before, after):
    assert edit(before, lambda call: [RemoveArgument(call, call.keywords[0])]) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("def a():\n\tf()  # c\n", "def a():\n\tf()  # c\n\tif x:\n\t\ty()\n"),
        ("if a: f(); b()\n", "if a:\n    f()\n    if x:\n        y()\n    b()\n"),
        ("if a: \\\n  f()\n", "if a:\n    f()\n    if x:\n        y()\n"),
        ("a\r\nf()", "a\r\nf()\r\nif x:\r\n    y()"),
    ],
)
def test_insert_follows_the_style_of_the_file(before, after):
    assert edit(before, lambda call: [Insert(call.parent, ("if x:\n    y()",), after=True)]) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [("if a:\n  f()\n", "if a:\n  pass\n"), ("if a:\n  # why\n  f()\n  b()\n", "if a:\n  # why\n  b()\n")],
)
def test_remove_statement(before, after):
    assert edit(before, lambda call: [replace(call.parent)]) == after


def test_enclose_and_decorate():
    def make(call):
        function = call.parent.parent
        header = ("with ", Imported("torch"), ".no_grad():")
        return [Enclose(call.parent, function.body[1], header), Decorate(function, ("cached",))]

    before = "'''Doc.'''\ndef a():\n  # why\n  f('''x\n  y''')\n  b()\n  c()\n"
    assert edit(before, make) == (
        "'''Doc.'''\nimport torch\n@cached\ndef a():\n  # why\n  with torch.no_grad():\n"
        "    f('''x\n  y''')\n    b()\n  c()\n"
    )


def test_a_fix_that_breaks_one_file_changes_none_and_spares_the_other_fixes():
    project = project_of({"a.py": "f()", "b.py": "f()", "c.py": "f()"})
    a, b, c = (module.nodes(ast.Call)[0] for module in project.modules)
    broken = fix(replace(a, "g()"), replace(b, "g(("))
    changed, undone = apply(project, [broken, fix(replace(c, "g()"))])
    assert list(changed) == ["c.py"]
    assert list(undone) == [broken]


@pytest.mark.parametrize(
    "imported",
    [
        "import ddp_support as ddp\n",
        "try:\n    import ddp_support as ddp\nexcept ImportError:\n    from . import ddp_support as ddp\n",
    ],
)
def test_an_import_of_the_support_file_that_comes_too_late_moves_up(imported):
    source = f"import os\nf()\nimport sys\n{imported}ddp.barrier()\n"
    after = edit(source, lambda call: [replace(call, Support("rank"), "()")])
    assert after == "import os\nimport ddp_support as ddp\nddp.rank()\nimport sys\nddp.barrier()\n"


def test_an_import_of_the_support_file_in_a_try_is_used_again():
    imported = (
        "try:\n    import ddp_support as ddp\nexcept ImportError:\n    from . import ddp_support as ddp\n"
    )
    after = edit(f"import os\n{imported}f()\n", lambda call: [replace(call, Support("rank"), "()")])
    assert after == f"import os\n{imported}ddp.rank()\n"
