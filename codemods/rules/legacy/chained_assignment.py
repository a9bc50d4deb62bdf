import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NUMBER, Made, Plain
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import argument, parent, text
from codemods.editing.edits import Code, fix, quoted, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.libraries import releases

_DATAFRAME_FACTORIES = ("pandas.DataFrame", "pandas.read_csv", "pandas.read_table", "pandas.read_excel")
_DATAFRAME_ATTRIBUTES = torch_api.words("at attrs axes columns iat iloc index ix loc values T")


def find(project: Project) -> Iterator[Diagnosis]:
    for maker in project.calls_to(*_DATAFRAME_FACTORIES):
        for table in project.containers.references(maker):
            if (found := _chained_write(project, table)) and releases.is_reached(project, "pandas 3.0"):
                target, code = found
                fault = f"since pandas 3.0, assigning to `{text(target)}` does not change the DataFrame"
                if code:
                    yield Diagnosis(target, f"{fault}; the fix uses `loc`", fix(replace(target, *code)))
                else:
                    yield Diagnosis(
                        target, f"{fault}; name both the row and the column in one `loc` or `iloc`"
                    )


def _chained_write(project: Project, table: ast.expr) -> tuple[ast.Subscript, Code] | None:
    """Matches `table[column][row] = ...`.

    Returns that target and its `loc` form, which is empty if there is no certain one.
    """
    selection, column = parent(table), None
    if isinstance(selection, ast.Attribute) and selection.attr not in _DATAFRAME_ATTRIBUTES:
        column = quoted(selection.attr, table)
    elif not isinstance(selection, ast.Subscript) or selection.value is not table:
        return None
    is_array = isinstance(outer := parent(selection), ast.Attribute) and outer.attr == "values"
    part = outer if is_array else selection
    target = parent(part)
    if not (isinstance(target, ast.Subscript) and target.value is part and isinstance(target.ctx, ast.Store)):
        return None
    if not all(
        isinstance(value, Made) and value.name in _DATAFRAME_FACTORIES for value in project.infer(table)
    ):
        return None
    key = selection.slice if isinstance(selection, ast.Subscript) else None
    # `.values[i]` and slices index by position, but `loc` by label. `table[mask]` selects rows, not a column.
    is_everything = text(target.slice) == ":"
    is_label = not is_array and not isinstance(target.slice, ast.Slice | ast.Tuple)
    is_label = is_label and not _may_be_position(project, table, target.slice)
    is_column = key is None or _is_column(project, key)
    if not (is_column and (is_everything or is_label)):
        return target, ()
    return target, (table, ".loc[", ":" if is_everything else target.slice, ", ", key or column or "", "]")


def _may_be_position(project: Project, table: ast.expr, row: ast.expr) -> bool:
    """Old releases took an integer for a position if the labels were strings. `loc` would add a row."""
    calls = (value.call for value in project.infer(table) if isinstance(value, Made))
    has_labels = any(argument(it, 1, "index") or argument(it, None, "index_col") for it in calls)
    return has_labels and NUMBER in project.infer(row)


def _is_column(project: Project, key: ast.expr) -> bool:
    loops = (parent(it) for it in (scopes.bindings(key) if isinstance(key, ast.Name) else ()))
    if any(isinstance(loop, ast.For) and text(loop.iter).endswith(".columns") for loop in loops):
        return True
    return all(isinstance(value, Plain) and value.kind == "string" for value in project.infer(key))


RULE = Rule(
    name="chained-assignment",
    group="legacy",
    title="Write to pandas tables with loc",
    finds="""An assignment to a part of a DataFrame's column, such as `table.total[key] += 1` or
        `table["total"].values[:] = 0`.""",
    why="""Since pandas 3.0, a column that is taken from a DataFrame behaves as a copy. Writing to it leaves
        the DataFrame unchanged, and writing to its `values` raises.""",
    error="""ChainedAssignmentError: A value is being set on a copy of a DataFrame or Series
        ValueError: assignment destination is read-only""",
    remedy="""The fix selects the row and the column in one `loc`, which works in old releases too. Writes
        that may index by position, such as slices, are only reported.""",
    example=Example(
        """
        import pandas as pd

        table = pd.DataFrame(0.0, index=["loss"], columns=["total"])
        table.total["loss"] += 0.5
        """,
        """
        import pandas as pd

        table = pd.DataFrame(0.0, index=["loss"], columns=["total"])
        table.loc["loss", "total"] += 0.5
        """,
    ),
    find=find,
)
