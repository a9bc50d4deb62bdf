"""The whole set, which is too slow for the default run: `pytest tests/verify/every_migration.py`."""

import pytest

from tests.verify.checking import assert_caught, assert_no_alarm, verified
from tests.verify.migrations import RIGHT, WRONG


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_migration_raises_no_alarm(project, name):
    assert_no_alarm(*verified(RIGHT[name], project))


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_migration_is_caught(project, name):
    assert_caught(WRONG[name], *verified(WRONG[name], project))
