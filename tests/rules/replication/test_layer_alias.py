from tests.rules.replication.programs import each, each_sample_case, program

RULE = "layer-alias"
NODE = """
    class Node:
        def __init__(self, layer, before=None):
            self.layer, self.before = layer, before
        def __call__(self, x):
            return self.layer(x)
"""
NODES = "self.nodes = [Node(nn.Linear(4, 4)) for _ in range(2)]\n"
REGISTERED = "self.layers = nn.ModuleList(node.layer for node in self.nodes)"
LOOP = "for node in self.nodes: x = node.layer(x)\nreturn x"


@each_sample_case(RULE)
def test_sample(two_gpus, case):
    two_gpus.sample_fixed(RULE, case)


@each(
    by_field=program(LOOP, setup=NODES + REGISTERED, above=NODE),
    by_method=program("return self.nodes[1](x)", setup=NODES + REGISTERED, above=NODE),
)
def test_fixed(two_gpus, case):
    two_gpus.fixed(case, RULE)


def test_nodes_that_hold_each_other_are_reported(two_gpus):
    chain = "first = Node(nn.Linear(4, 4))\nself.nodes = [first, Node(nn.Linear(4, 4), first)]\n"
    two_gpus.reported(program(LOOP, setup=chain + REGISTERED, above=NODE), RULE)


def test_nodes_whose_layers_are_not_registered_are_reported(two_gpus):
    two_gpus.reported(program(LOOP, setup=NODES, above=NODE), "unregistered-layer")


@each(
    no_weights=program(LOOP, setup="self.nodes = [Node(nn.ReLU())]", above=NODE),
    only_counted=program("return self.layers[len(self.nodes) - 1](x)", setup=NODES + REGISTERED, above=NODE),
    sizes_that_are_multiplied=program(
        "return x * reduce(mul, self.sizes)",
        setup="self.sizes = [n for n in self.linear.weight.shape]",
        above="from functools import reduce\nfrom operator import mul",
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
