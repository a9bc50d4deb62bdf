"""Which programs with a copy of Synchronized-BatchNorm-PyTorch run on torch's DistributedDataParallel."""

from pathlib import Path

import pytest

from tests.helpers import findings, rewritten

PROGRAM = Path(__file__).with_name("programs") / "vendored_sync_bn"
FILES = {path.name: path.read_text() for path in PROGRAM.glob("*.py")}
HOOK = "loss.register_hook(clip)\n"


def test_an_unedited_copy_stays_as_it_is():
    files = rewritten(FILES, "ddp")
    assert files["shared_norm.py"].decode() == FILES["shared_norm.py"]
    assert b"ddp.synchronized(DataParallelWithCallback, nn.Sequential" in files["train.py"]
    assert b"ddp.synchronized(patch_replication_callback, critic)" in files["train.py"]
    assert b"class DataParallel(" not in files["ddp_support.py"]


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_hook_brings_the_fallback_wrapper(is_added_later):
    files = rewritten(FILES, "ddp") if is_added_later else {path: it.encode() for path, it in FILES.items()}
    files = rewritten({**files, "train.py": files["train.py"] + HOOK.encode()}, "ddp")
    assert files["train.py"].count(b"wrap=ddp.DataParallel") == 1
    assert b"critic = ddp.DataParallel(" in files["train.py"]
    assert not findings(files, "ddp")


@pytest.mark.parametrize(
    ("in_library", "in_script"),
    [
        ("    def gather(self, outputs, device):\n        return outputs\n\n", ""),
        ("", "print(isinstance(maker, DataParallelWithCallback))\n"),
        ("", "torch.save(maker, 'whole.pt')\n"),
    ],
)
def test_a_class_that_is_more_than_a_switch_is_kept(in_library, in_script):
    header = "class DataParallelWithCallback(nn.DataParallel):\n"
    library = FILES["shared_norm.py"].replace(header, header + in_library)
    files = rewritten({"shared_norm.py": library, "train.py": FILES["train.py"] + in_script}, "ddp")
    assert b"class DataParallelWithCallback(ddp.DataParallel)" in files["shared_norm.py"]
    assert b"ddp.link_replicas(execute_replication_callbacks" in files["shared_norm.py"]
