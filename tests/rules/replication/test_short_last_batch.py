from tests.rules.replication.programs import each, program

RULE = "short-last-batch"


def scaled(use, signature="x, shift=0, scale=1"):
    return program("return self.linear(x) * scale + shift", use, signature=signature)


@each(
    one_row=scaled("agree(model(x[:1], scale=2), net(x[:1], scale=2))"),
    keyword_only=scaled("model(x[:1], x[:1], scale=2)", "x, shift, *, scale"),
    last_of_a_loader=scaled("for rows in torch.utils.data.DataLoader(x, 5): model(rows, scale=2)"),
)
def test_fixed(two_gpus, case):
    two_gpus.fixed(case, RULE)


def test_a_forward_without_names_is_reported(two_gpus):
    two_gpus.reported(program("return x[0] * scale", "model(x[:1], scale=2)", signature="*x, scale"), RULE)


@each(
    by_position=scaled("model(x[:1], 0, 2)"),
    a_tensor_by_keyword=scaled("model(x[:1], shift=x[:1], scale=2)"),
    last_is_dropped=scaled(
        "for rows in torch.utils.data.DataLoader(x, 5, drop_last=True): model(rows, scale=2)"
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
