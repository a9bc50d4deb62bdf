import pytest

from tests.helpers import findings, rewritten
from tests.rules.legacy.running import fixed, installed, is_left_alone

RULE = "chained-assignment"
HEAD = "import pandas as pd\ntable = pd.DataFrame(index=['loss'], columns=['total'])\n"
WRITES = HEAD + "for name in table.columns:\n    table[name].values[:] = 0\ntable.total['loss'] += 0.5\n"


def test_it_names_row_and_column_at_once(tmp_path):
    assert rewritten(WRITES, RULE)["model.py"].decode().splitlines()[-2:] == [
        "    table.loc[:, name] = 0",
        "table.loc['loss', 'total'] += 0.5",
    ]
    assert not findings(WRITES, RULE, libraries=installed(tmp_path, "pandas-2.2.0"))


def test_it_runs_after_the_fix():
    pytest.importorskip("pandas", minversion="3.0")
    assert fixed(WRITES + "result = table.total['loss']", RULE, ValueError) == 0.5


@pytest.mark.parametrize(
    "code",
    [
        "table.total[1:3] = 0",
        "table.total[0] = 1",
        "for row in range(1): table.total[row] = 1",
        "table[table.total > 0]['total'] = 0",
    ],
)
def test_positions_and_rows_are_reported(code):
    assert [finding.fix for finding in findings(HEAD + code, RULE)] == [None]


def test_an_integer_is_a_label_in_the_default_index():
    source = "import pandas as pd\ntable = pd.read_csv('a')\ntable.total[0] = 1"
    assert b"table.loc[0, 'total'] = 1" in rewritten(source, RULE)["model.py"]


def test_look_alikes():
    assert is_left_alone(HEAD + "table.loc['loss'] = table.total['loss']\ntable['total'] = 0", RULE)
