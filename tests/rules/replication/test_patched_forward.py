from inspect import cleandoc

from tests.rules.replication.programs import (
    each,
    program,
)

RULE = "patched-forward"
CHECK = """
import copy
agree(model(x), net(x))
agree(net(x), F.linear(x, net.linear.weight, net.linear.bias).relu())
assert isinstance(net.linear, nn.Linear) and list(net.state_dict()) == ["linear.weight", "linear.bias"]
agree(copy.deepcopy(net)(x), net(x))
"""
RECTIFIED = "def rectified(self, x): return nn.Linear.forward(self, x).relu()"


def patched(code, above=RECTIFIED):
    return program("return self.linear(x)", cleandoc(code) + CHECK, above=above)


@each(
    method_type=patched("import types\nnet.linear.forward = types.MethodType(rectified, net.linear)"),
    by_name=patched("setattr(net.linear, 'forward', rectified.__get__(net.linear))"),
    another_method=patched("net.encode = (lambda self, x: self.linear(x).relu()).__get__(net)").replace(
        "return self.linear(x)\n", "return self.encode(x)\n"
    ),
    descriptor=patched("layer = net.linear\nlayer.forward = rectified.__get__(layer)"),
    partial=patched("from functools import partial\nnet.linear.forward = partial(rectified, net.linear)"),
    closure=patched(
        """
        def patch(layer):
            plain = layer.forward
            def forward(x):
                return plain(x).relu()
            layer.forward = forward
        for child in net.children(): patch(child)
        """
    ),
    factory=patched(
        """
        def forward_for(layer):
            return lambda x: rectified(layer, x)
        for child in net.modules():
            if isinstance(child, nn.Linear):
                child.forward = forward_for(child)
        """
    ),
    whole_model=patched("def patch(net): net.forward = lambda x: net.linear(x).relu()\npatch(net)"),
)
def test_fixed(two_gpus, case):
    two_gpus.fixed(case, RULE)


def test_it_is_unsafe_where_types_are_compared(two_gpus):
    case = patched("net.linear.forward = rectified.__get__(net.linear)\nprint(type(net.linear) == nn.Linear)")
    two_gpus.fixed(case, RULE, "unsafe")


@each(
    a_global=patched("net.forward = lambda x: net.linear(x).relu()"),
    another_layer=patched(
        """
        def patch(layer):
            plain, adapter = layer.forward, nn.Linear(4, 4).cuda()
            layer.forward = lambda x: plain(x).relu() + 0 * adapter(x)
        patch(net.linear)
        """
    ),
)
def test_reported(two_gpus, case):
    two_gpus.reported(case, RULE)


@each(
    the_class=patched("plain = Net.forward\nNet.forward = lambda self, x: plain(self, x).relu()"),
    a_class_that_is_passed_in=patched(
        """
        def patch(kind):
            plain = kind.forward
            kind.forward = lambda self, x: plain(self, x).relu()
        patch(globals()["Net"])
        """
    ),
    no_weights=program("return self.linear(x)", "net.linear.forward = lambda x: x\nagree(model(x), x)"),
    the_wrapper=program(
        "return x", "plain = model.forward\nmodel.forward = lambda x: plain(-x)\nagree(model(x), -x)"
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
