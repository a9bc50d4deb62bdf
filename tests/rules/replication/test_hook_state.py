from tests.rules.replication.programs import each, program

RULE = "hook-state"
KEEP = "seen = {}\ndef keep(layer, inputs, output): seen['y'] = output\n"
READ = "\nmodel(x)\nagree(seen['y'], F.linear(x, net.linear.weight, net.linear.bias))"


def hooked(use):
    return program("return self.linear(x)", use)


@each(
    one_slot=hooked(KEEP + "net.linear.register_forward_hook(keep)" + READ),
    in_a_loop=hooked(
        KEEP + "for name, layer in model.module.named_children(): layer.register_forward_hook(keep)" + READ
    ),
    taken_out=hooked(KEEP + "net.linear.register_forward_hook(keep)" + READ.replace("['y']", ".pop('y')")),
    read_by_forward=program(
        "self.linear(x)\nreturn self.seen",
        setup="def keep(layer, inputs, output): self.seen = output.relu()\n"
        "self.linear.register_forward_hook(keep)",
    ),
    a_list=hooked(
        """
        class Probe:
            def __init__(self, layer):
                self.seen = []
                layer.register_forward_hook(lambda layer, inputs, output: self.seen.append(output))
        probe = Probe(net.linear)
        model(x)
        assert len(probe.seen[0]) == 6
        """
    ),
)
def test_reported(two_gpus, case):
    two_gpus.reported(case, RULE)


@each(
    on_the_wrapper=hooked(KEEP + "model.register_forward_hook(keep)" + READ),
    by_device=hooked(
        KEEP.replace("'y'", "output.device")
        + "net.linear.register_forward_hook(keep)\nmodel(x)\nassert len(seen) == 2"
    ),
    another_model=hooked(
        KEEP + "other = nn.Linear(4, 4).cuda()\nother.register_forward_hook(keep)\nother(x), seen['y']"
    ),
    changes_the_output=hooked(
        "net.linear.register_forward_hook(lambda _, x, y: -y)\nagree(model(x), net(x))"
    ),
    on_the_replicas_layer=program(
        "self.linear(x)\nreturn self.linear.seen",
        setup="def keep(layer, inputs, output): layer.seen = output\nself.linear.register_forward_hook(keep)",
    ),
    shapes=hooked(
        KEEP.replace("= output", "= output.shape")
        + "net.linear.register_forward_hook(keep)\nmodel(x), seen['y']"
    ),
    summary=hooked(
        KEEP + "def summary(net): handle = net.linear.register_forward_hook(keep); net(x); handle.remove()\n"
        "summary(net)\nassert len(seen['y']) == 6"
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
