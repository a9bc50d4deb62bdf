import pytest

from tests.helpers import findings, rewritten, write
from tests.rules.replication.programs import each_sample_case, sample_files

RULE = "unfit-wrap"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


@pytest.mark.parametrize(("saved", "safety"), [("model.module", "safe"), ("model", "unsafe")])
def test_an_unfit_class_is_read_from_installed_packages(tmp_path, saved, safety):
    write(
        tmp_path,
        {
            "balancing/__init__.py": "from .core import Balanced",
            "balancing/core.py": sample_files(RULE)["model.py"],
        },
    )
    source = f"""
        import torch
        from balancing import Balanced

        def train(backbone, x):
            model = torch.nn.DataParallel(Balanced(3, backbone)).cuda()
            model.module.backward(model(x).sum())
            return {saved}.state_dict()
    """
    assert not findings(source, "replication")
    assert [finding.fix for finding in findings(source, "replication", libraries=(tmp_path,))] == [safety]
    after = rewritten(source, "replication", libraries=(tmp_path,), unsafe_fixes=True)["model.py"].decode()
    assert "model = Balanced(3, torch.nn.DataParallel(backbone)).cuda()" in after
    assert ".module" not in after
