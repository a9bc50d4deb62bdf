import pickle

import pytest

from codemods.analysis.source.file_kinds import runs_code_at_import
from tests.helpers import findings, project_of, rewritten
from tests.rules.legacy.running import INSTALLED, fixed, installed, is_left_alone, result_of

RULE = "weights-only"
HEAD = "import argparse, torch\nimport numpy as np\nnet = torch.nn.Linear(1, 1)\n"
RELOAD = "torch.save({{'model': net.state_dict(), 'it': {}}}, 'last.pt')\nit = torch.load('last.pt')['it']\n"
ARGUMENTS = """
from pathlib import Path
parser = argparse.ArgumentParser()
parser.add_argument('--out', type=Path, default='runs')
"""
THROUGH_FUNCTIONS = """
def save(state, path):
    torch.save(state, path)
def load(path):
    if not path:
        return None
    elif saved := torch.load(path):
        return saved
def score():
    return np.float32(2) / 4
best = 0
best = max(best, score())
state = dict(model=net.state_dict())
state['best'] = best
save(state, 'a')
result = load('a')['best']
"""
OWN_CLASS = {
    "model.py": HEAD + "from data import make\n" + RELOAD.format("make()") + "result = it.counts[0]",
    "data.py": "from words import Words\ndef make():\n    return Words()",
    "words.py": "import numpy\nclass Words:\n    def __init__(self):\n        self.counts = numpy.ones(1)",
}
WHOLE_MODEL = HEAD + "torch.save(net, 'a')\npath = 'a'\nresult = torch.load(path).eval().in_features"


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (HEAD + RELOAD.format("argparse.Namespace(lr=np.mean([1, 2]))") + "result = it.lr", 1.5),
        (HEAD + ARGUMENTS + RELOAD.format("parser.parse_args([])") + "result = it.out.name", "runs"),
        (HEAD + RELOAD.format("[np.random.get_state()]") + "result = it[0][0]", "MT19937"),
        (HEAD + THROUGH_FUNCTIONS, 0.5),
        (OWN_CLASS, 1),
    ],
)
def test_it_loads_after_the_fix(sources, expected):
    assert fixed(sources, RULE, pickle.UnpicklingError) == expected


def test_other_types_are_still_refused():
    source = (
        HEAD + RELOAD.format("np.ones(1)") + "vars(torch)['save'](argparse.Namespace(), 'b')\ntorch.load('b')"
    )
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace"):
        result_of(rewritten(source, RULE, libraries=INSTALLED))


def test_switching_the_check_off_is_unsafe():
    assert [finding.fix for finding in findings(WHOLE_MODEL, RULE, libraries=INSTALLED)] == ["unsafe"]
    assert fixed(WHOLE_MODEL, RULE, pickle.UnpicklingError, unsafe_fixes=True) == 1


def test_it_holds_on_a_line_that_the_conversion_rewrites():
    train = "model = torch.nn.DataParallel(net)\nmodel(torch.ones(2, 1)).sum().backward()\n"
    source = HEAD + train + RELOAD.format("argparse.Namespace(lr=1)") + "result = it.lr"
    converted_earlier = rewritten(source, "ddp")
    assert b"ddp.load(" in converted_earlier["model.py"]
    assert fixed(converted_earlier, RULE, pickle.UnpicklingError) == 1
    assert result_of(rewritten(source, libraries=INSTALLED)) == 1


def test_numpy_stays_imported_where_it_was_when_its_only_use_is_replaced():
    scoring = "import numpy\ndef score():\n    return numpy.mean([1, 2])\n"
    head = "import numpy as np\nimport torch\nfrom scoring import score\n"
    code = "torch.save({'it': score()}, 'a')\nresult = np.int(torch.load('a')['it'])\n"
    files = rewritten({"model.py": head + code, "scoring.py": scoring}, libraries=INSTALLED)
    assert files["model.py"].decode().startswith(head)
    assert result_of(files) == 1


def test_an_old_torch_needs_nothing(tmp_path):
    assert not findings(WHOLE_MODEL, RULE, libraries=installed(tmp_path, "torch-2.5.1"))


@pytest.mark.parametrize(
    "code",
    [
        RELOAD.format("[float(np.mean([1])), np.ones(1).tolist(), vars(argparse.Namespace()), np.inf]"),
        RELOAD.format("np.ones(1)").replace("load('last.pt'", "load('last.pt', weights_only=True"),
        "torch.serialization.add_safe_globals([argparse.Namespace])\n"
        + RELOAD.format("argparse.Namespace()"),
        "torch.save({'it': np.ones(1)}, a)\nnet.load_state_dict(torch.load(b))\ntorch.load(c)['other']",
        "torch.save({'it': np.ones(1)}, 'a.pt')\ntorch.save({'it': 1}, 'b.pt')\ntorch.load('b.pt')['it']",
    ],
)
def test_look_alikes(code):
    assert is_left_alone(HEAD + code, RULE)


LIBRARY = """\
import argparse

import torch


def save(state):
    torch.save(state, "a")


def arguments():
    return torch.load("a")["args"]


def best():
    return torch.load("a")["best"]
"""
SAVES = """
import argparse, numpy as np, library
library.save({"args": argparse.Namespace(lr=2), "best": np.float32(3)})
result = library.best() * library.arguments().lr
"""


def test_one_call_below_the_imports_serves_every_load():
    sources = {"model.py": SAVES, "library.py": LIBRARY.encode()}
    assert fixed(sources, RULE, pickle.UnpicklingError) == 6
    files = rewritten(sources, RULE, libraries=INSTALLED)
    assert files["library.py"].decode() == LIBRARY.replace(
        "import torch\n",
        "import torch\nimport ddp_support as ddp\nimport numpy as np\n\n"
        "torch.serialization.add_safe_globals([argparse.Namespace, *ddp.numpy_types(np)])\n",
    )
    assert not runs_code_at_import(project_of(files).module("library.py"))


def own_class(words_head=""):
    resume = "def resume():\n    return torch.load('a')['words']\n"
    main = "if __name__ == '__main__':\n    import data\n    data.save()\n    result = resume().size"
    return {
        "model.py": f"import torch\n{resume}{main}",
        "data.py": "import torch\nfrom words import Words\ndef save(): torch.save({'words': Words()}, 'a')",
        "words.py": f"{words_head}class Words: size = 1",
    }


@pytest.mark.parametrize(
    ("sources", "indent"),
    [(own_class(), ""), (own_class(words_head="import model\n"), "    ")],
    ids=["at the top", "beside the load, to avoid a cycle"],
)
def test_where_a_class_is_imported(sources, indent):
    assert fixed(sources, RULE, pickle.UnpicklingError) == 1
    lines = rewritten(sources, RULE, libraries=INSTALLED)["model.py"].decode().splitlines()
    assert f"{indent}from words import Words" in lines
    assert f"{indent}torch.serialization.add_safe_globals([Words])" in lines


def test_the_call_follows_a_class_of_the_same_file():
    source = HEAD + "class Words:\n    size = 1\n" + RELOAD.format("Words()") + "result = it.size"
    assert fixed(source, RULE, pickle.UnpicklingError) == 1


@pytest.mark.parametrize(("held", "safety"), [("np.ones(1)", "safe"), ("net", "unsafe")])
def test_a_list_for_one_load_does_not_hide_another(held, safety):
    allowed = "torch.serialization.add_safe_globals([argparse.Namespace])\n"
    other = f"torch.save({{'other': {held}}}, 'b.pt')\ntorch.load('b.pt')['other']"
    source = HEAD + allowed + RELOAD.format("argparse.Namespace()") + other
    assert [finding.fix for finding in findings(source, RULE, libraries=INSTALLED)] == [safety]


def test_the_call_at_the_top_leaves_setup_under_the_main_guard():
    lines = [
        "model = torch.nn.DataParallel(torch.nn.Linear(1, 1))",
        *RELOAD.format("np.ones(1)").splitlines(),
    ]
    source = "import torch\nimport numpy as np\n\nif __name__ == '__main__':\n    " + "\n    ".join(lines)
    code = rewritten(source.encode(), libraries=INSTALLED)["model.py"].decode()
    assert "\ntorch.serialization.add_safe_globals(" in code
    assert "__main__':\n    ddp.setup()\n" in code


def test_an_optional_import_of_torch_stays_optional():
    head = "import argparse\ntry:\n    import torch\nexcept ImportError:\n    torch = None\n"
    source = head + "torch.save({'it': argparse.Namespace(lr=1)}, 'a')\nresult = torch.load('a')['it'].lr"
    assert fixed(source, RULE, pickle.UnpicklingError) == 1
    assert rewritten(source, RULE, libraries=INSTALLED)["model.py"].decode().startswith(head)
