from tests.rules.replication.programs import each, program

RULE = "wrong-dimension"
STEPS = "x = torch.randn(6, 6, 4).cuda()\n"
LSTM = "self.rnn = nn.LSTM(4, 4, 2, batch_first=True)"


def with_second(forward, value, setup="", **more):
    use = f"{STEPS}other = {value}\nagree(model(x, other), net(x, other))"
    return program(forward, use, setup, signature="x, mask", **more)


@each(
    state=with_second("return self.rnn(x, mask)[0]", "(torch.zeros(2, 6, 4).cuda(),) * 2", LSTM),
    unpacked_state=with_second(
        "h, c = mask\nreturn self.rnn(x, (h, c))[0]", "torch.zeros(2, 6, 4).cuda(), x[:2]", LSTM
    ),
    steps_first=program(
        "return self.rnn(self.linear(x))[0]", f"{STEPS}agree(model(x), net(x))", "self.rnn = nn.GRU(4, 4)"
    ),
    returned_state=program("return self.rnn(x)[1]", f"{STEPS}agree(model(x), net(x))", LSTM),
    in_a_helper=with_second(
        "return mix(mask, x)", "torch.rand(6, 6).cuda()", above="def mix(a, b): return a @ b"
    ),
    adjacency=with_second("return mask @ self.linear(x)", "torch.eye(6).cuda()"),
    graph=program(
        "return torch.mm(adj, self.linear(x))", "model(x, x.repeat(1, 2)[:, :6])", signature="x, adj"
    ),
    einsum=with_second("return torch.einsum('bnc,nm->bmc', x, mask)", "x[0].repeat(1, 2)"),
    causal_mask=with_second(
        "return self.attention(x, x, x, attn_mask=mask)[0]",
        "torch.triu(torch.ones(6, 6), 1).bool().cuda()",
        "self.attention = nn.MultiheadAttention(4, 1, batch_first=True)",
    ),
    list_of_images=program(
        "return torch.cat([self.linear(image[None]) for image in images])",
        "images = [row for row in x]\nagree(model(images), net(images))",
        signature="images",
    ),
)
def test_reported(two_gpus, case):
    two_gpus.reported(case, RULE)


@each(
    state_with_the_batch_first=with_second(
        "return self.rnn(x, mask.transpose(0, 1).contiguous())[0]",
        "x[:, :1]",
        "self.rnn = nn.GRU(4, 4, batch_first=True)",
    ),
    along_dimension_1=with_second(
        "return self.rnn(x, mask)", "x[:1]", "self.rnn = nn.GRU(4, 4)", wrap="nn.DataParallel(net, dim=1)"
    ),
    transposed_inside=program(
        "return self.rnn(x.transpose(0, 1))[0][-1]",
        f"{STEPS}agree(model(x), net(x))",
        "self.rnn = nn.GRU(4, 4)",
    ),
    last_layer_of_the_state=program("return self.rnn(x)[1][0][-1]", f"{STEPS}agree(model(x), net(x))", LSTM),
    cell=with_second("return self.cell(x[:, 0], mask)", "x[:, 1]", "self.cell = nn.GRUCell(4, 4)"),
    one_matrix_for_each_sample=with_second("return mask @ x", "torch.rand(6, 6, 6).cuda()"),
    padding_mask=with_second("return x.sum(2) * mask", "torch.ones(6, 6).cuda()"),
    list_of_views=program(
        "return [self.linear(view) for view in views]",
        "agree(model([x, -x]), net([x, -x]))",
        signature="views",
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
