from tests.rules.replication.programs import each, program

RULE = "loss-per-gpu"
MEAN = "F.mse_loss(self.linear(x), x)"


def trained(forward, step, **more):
    """Runs a step with the bare model and with the wrapper, and compares the gradients."""
    steps = [
        f"net.zero_grad()\n{step.replace('model', it)}\n{it}_grad = net.linear.bias.grad"
        for it in ("net", "model")
    ]
    return program(forward, "\n".join([*steps, "agree(model_grad, net_grad)"]), **more)


@each(
    alone=trained(f"return {MEAN}", "model(x).backward()"),
    by_key=trained(f"out = {{}}\nout['loss'] = {MEAN}\nreturn out", "(model(x)['loss'] / 2).backward()"),
    unpacked=trained(f"return {MEAN}, x", "cost, _ = model(x)\ncost.backward()\nprint(cost.item())"),
    summed=trained("return self.linear(x).square().sum()", "model(x).backward()"),
    criterion_that_sums=trained(
        "return self.cost(self.linear(x), x)",
        "model(x).backward()",
        setup="self.cost = nn.L1Loss(reduction='sum')",
    ),
    several=trained(
        f"return dict(a={MEAN}, b=self.linear(x).mean())", "sum(it for it in model(x).values()).backward()"
    ),
    only_logged_as_a_mean=trained(f"return {MEAN}", "loss = model(x)\nprint(loss.mean())\nloss.backward()"),
    read=program(f"return {MEAN}", "agree(model(x).item(), net(x).item())"),
    through_a_function=program(f"return {MEAN}", "def cost(): return model(x)\ncost().backward()"),
)
def test_fixed(two_gpus, case):
    two_gpus.fixed(case, RULE)


def test_a_loss_of_unknown_kind_gets_an_unsafe_mean(two_gpus):
    case = trained("return self.linear(x).sum() / len(x)", "loss = model(x)\nloss.backward()")
    assert "model(x).mean()" in two_gpus.fixed(case, RULE, "unsafe")


@each(
    reduced=trained(f"return {MEAN}", "model(x).mean().backward()"),
    reduced_for_several_gpus=trained(
        f"return {MEAN}",
        "loss = model(x)\nif torch.cuda.device_count() > 1: loss = loss.mean()\nloss.backward()",
    ),
    in_two_branches=program(
        f"return {MEAN}",
        "loss = model(x)\nif torch.cuda.device_count() > 1: loss.mean().backward()\nelse: loss.backward()",
    ),
    reduced_in_place=program(
        f"return {{'loss': {MEAN}}}",
        "out = model(x)\nfor key in out: out[key] = out[key].mean()\nout['loss'].backward()",
    ),
    with_a_gradient=program(f"return {MEAN}", "loss = model(x)\nloss.backward(torch.ones_like(loss))"),
    one_row=program("return self.linear(x).sum(1)", "losses = model(x)\nlosses[0].backward()"),
    computed_outside=trained("return self.linear(x)", "loss = F.mse_loss(model(x), x)\nloss.backward()"),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
