"""The reference for an original that today's libraries do not run."""

from types import SimpleNamespace

from migrate_ddp.git.repository import Repository
from migrate_ddp.project import interpreter
from migrate_ddp.project.settings import Settings
from migrate_ddp.verify.repairs import with_legacy_fixes
from tests.app.helpers import cli, commit

TRAIN = """\
import torch
from collections import Iterable
torch.save(torch.nn.Linear(1, 1), "last.pt")
torch.nn.DataParallel(torch.load("last.pt"))(torch.ones(2, 1)).sum().backward()
"""


def test_it_has_the_unsafe_legacy_fixes_of_the_branch_and_no_conversion(project):
    cli("migrate", commit(project, {"train.py": TRAIN}), "--unsafe-fixes", "--no-verify")
    repository = Repository(project)
    sandbox = SimpleNamespace(
        repository=repository, settings=Settings(project), interpreter=interpreter.choose(None)
    )
    base, branch = map(repository.commit_of, ("HEAD", "migrate-ddp"))
    assert b"ddp.setup" in repository.sources(branch).files["train.py"]
    expected = TRAIN.replace("collections", "collections.abc").replace(
        '"last.pt"))', '"last.pt", weights_only=False))'
    )
    assert repository.sources(with_legacy_fixes(sandbox, base, branch)).files == {
        "train.py": expected.encode()
    }
