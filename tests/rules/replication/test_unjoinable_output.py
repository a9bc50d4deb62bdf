from tests.helpers import rewritten
from tests.rules.replication.programs import each, program

RULE = "unjoinable-output"
RECORD = """
    from dataclasses import dataclass

    @dataclass
    class Out:
        scores: torch.Tensor
"""
RETURN, READ = "return Out(self.linear(x))", "agree(model(x).scores, net(x).scores)"


@each(
    plain=program(RETURN, READ, above=RECORD),
    in_a_tuple=program(
        "out = Out(scores=self.linear(x))\nreturn x, out",
        "agree(model(x)[1].scores, net(x)[1].scores)",
        above=RECORD,
    ),
    frozen_with_a_method_and_a_default=program(
        RETURN,
        "agree(model(x).best(), net(x).best())",
        above="""
        import dataclasses
        from typing import Optional

        @dataclasses.dataclass(frozen=True)  # stays
        class Out:
            scores: torch.Tensor
            extra: Optional[torch.Tensor] = None
            def best(self):
                return self.scores.argmax(1)

        @dataclasses.dataclass
        class Settings:
            rate: float = 0.1
        """,
    ),
)
def test_a_dataclass_becomes_a_named_tuple(two_gpus, case):
    code = two_gpus.fixed(case, RULE)
    assert "class Out(NamedTuple):" in code and code.count("# stays") == case.count("# stays")


def test_it_is_unsafe_where_tuples_are_told_apart(two_gpus):
    two_gpus.fixed(program(RETURN, f"{READ}\nprint(isinstance(net(x), tuple))", above=RECORD), RULE, "unsafe")


def test_line_ends_stay():
    source = f"import torch\nfrom torch import nn\n{program(RETURN, READ, above=RECORD)}"
    clean, windows = (rewritten(source.replace("\n", end).encode(), RULE) for end in ("\n", "\r\n"))
    assert windows["model.py"] == clean["model.py"].replace(b"\n", b"\r\n") != source.encode()


@each(
    changed_afterwards=program(RETURN, "out = model(x)\nout.scores = out.scores * 2", above=RECORD),
    read_as_a_dict=program(RETURN, "print(vars(model(x)))", above=RECORD),
    item=program("y = self.linear(x)\nreturn y, y.mean().item()"),
    count=program("return {'y': self.linear(x), 'rows': len(x)}"),
    zero_for_a_missing_loss=program("return self.linear(x), 0.0"),
    distribution=program("return torch.distributions.Normal(self.linear(x), 1.0)", "model(x)"),
    own_class=program(
        RETURN,
        READ,
        above="\n    class Out:\n        def __init__(self, scores):\n            self.scores = scores",
    ),
)
def test_reported(two_gpus, case):
    two_gpus.reported(case, RULE)


@each(
    named_tuple=program(
        RETURN, READ, above="from collections import namedtuple\nOut = namedtuple('Out', 'scores')"
    ),
    dict_subclass=program("return Out(y=self.linear(x))", above="class Out(dict): pass"),
    none=program("return self.linear(x), None"),
    summed=program("return sum(layer(x) for layer in self.children())"),
    accumulated=program("y = 0\nfor layer in self.children(): y = y + layer(x)\nreturn y"),
    used_inside=program("return Out(self.linear(x)).scores", above=RECORD),
    only_on_request=program(
        "y = self.linear(x)\nreturn y.sum().item() if plain else y", signature="x, plain=False"
    ),
    own_gather=program(
        "return 1.0",
        "assert model(x) == 2",
        above="\n    class Summing(nn.DataParallel):\n        def gather(self, parts, _): return sum(parts)",
        wrap="Summing(net)",
    ),
    one_gpu=program("return 1.0", "model(x)", wrap="nn.DataParallel(net, [0])"),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
