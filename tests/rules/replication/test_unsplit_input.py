from tests.helpers import findings, rewritten
from tests.rules.replication.programs import each, program

RULE = "unsplit-input"
BATCH = """
    class Batch:
        def __init__(self, rows):
            self.rows = rows
"""
SITES = """
    SCALES = {"a": 1.0, "b": 2.0}
    class Sites(torch.utils.data.Dataset):
        def __len__(self): return 6
        def __getitem__(self, index): return torch.ones(4), f"{index // 3}"
"""
OBJECT = program(
    "return self.linear(batch.rows)", "agree(model(Batch(x)), net(Batch(x)))", "", BATCH, "batch"
)


def with_names(forward, names="['a'] * 3 + ['b'] * 3"):
    return program(forward, f"names = {names}\nagree(model(x, names), net(x, names))", "", SITES, "x, names")


def test_a_dataclass_becomes_a_named_tuple(two_gpus):
    record = "from dataclasses import dataclass\n@dataclass\nclass Batch:\n    rows: torch.Tensor"
    two_gpus.fixed(
        OBJECT.replace("class Batch:\n    def __init__(self, rows):\n        self.rows = rows", record), RULE
    )


@each(
    object=OBJECT,
    object_beside_a_tensor=program("return x * batch.rows", "model(x, Batch(x))", "", BATCH, "x, batch"),
    collated=program(
        "return self.linear(batch.rows.cuda())",
        """
        def collate(samples): return Batch(torch.stack(samples)), None
        for step, (batch, _) in enumerate(torch.utils.data.DataLoader(x, 6, collate_fn=collate)):
            agree(model(batch), net(batch))
        """,
        above=BATCH,
        signature="batch",
    ),
    zipped=with_names("return torch.stack([row * SCALES[name] for row, name in zip(x, names)])"),
    indexed=with_names("return torch.stack([x[i] * SCALES[names[i]] for i in range(x.shape[0])])"),
    enumerated=with_names(
        "return torch.stack([x[i] * n for i, n in enumerate(names)])", "[1, 2, 3, 4, 5, 6]"
    ),
    from_a_dataset=program(
        "return torch.stack([row * int(name) for row, name in zip(self.linear(x), names)])",
        """
        for rows, names in torch.utils.data.DataLoader(Sites(), 6):
            agree(model(rows.cuda(), names), net(rows.cuda(), names))
        """,
        above=SITES,
        signature="x, names",
    ),
    looked_up=with_names("return x + torch.tensor([[SCALES[it]] for it in names]).cuda()"),
    lengths=with_names(
        "return nn.utils.rnn.pack_padded_sequence(x, names, True).data", "torch.full([6], 4).tolist()"
    ),
    only_strings=program(
        "return self.linear.weight[[len(text) for text in texts]]",
        "texts = ['a', 'bb']\nagree(model(texts), net(texts))",
        signature="texts",
    ),
)
def test_reported(two_gpus, case):
    two_gpus.reported(case, RULE)


@each(
    settings=program("return x * batch.rows", "agree(model(x, Batch(2)), x * 2)", "", BATCH, "x, batch"),
    named_tuple=OBJECT.replace(
        "class Batch:", "from typing import NamedTuple\nclass Batch(NamedTuple):"
    ).replace("def __init__(self, rows):\n        self.rows = rows", "rows: torch.Tensor"),
    names_of_heads=with_names("return [x * SCALES[name] for name in names]"),
    tensor_of_scales=with_names(
        "return torch.stack([a * b for a, b in zip(x, names)])", "torch.rand(6).cuda()"
    ),
    one_weight_for_each_view=program(
        "return sum(view * weight for view, weight in zip(views, weights))",
        "agree(model([x, x], [1, 2]), 3 * x)",
        signature="views, weights",
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)


def test_a_script_that_passes_an_object_keeps_data_parallel():
    script = {"train.py": f"import torch\nfrom torch import nn\n{OBJECT}".encode()}
    assert rewritten(script) == script
    assert "once for each rank" in findings(script, "data-parallel")[0].message
