from tests.rules.replication.programs import each, program

RULE = "pairwise-scores"


@each(
    operator=program("return self.linear(x) @ x.t()"),
    normalised=program("z = F.normalize(self.linear(x), dim=1)\nreturn torch.matmul(z, z.T) / 0.1"),
    in_a_helper=program(
        "return scores(self.linear(x), x)", above="def scores(a, b): return a.mm(b.transpose(0, 1))"
    ),
    einsum=program("return torch.einsum('ic,jc->ij', x, self.linear(x))"),
    cosine=program("z = self.linear(x)\nreturn F.cosine_similarity(z.unsqueeze(1), z.unsqueeze(0), dim=2)"),
    cdist=program("z = self.linear(x.flatten(1))\nreturn torch.cdist(z, z)"),
    last_two_dimensions=program("return x @ x.transpose(-1, -2)"),
    distances=program("return (x[:, None] - x[None]).norm(dim=2)"),
    contrastive_loss=program(
        "z = self.linear(x)\nkeys = z.t()\nreturn (z @ keys).logsumexp(1)",
    ),
)
def test_reported(two_gpus, case):
    two_gpus.reported(case, RULE)


@each(
    against_weights=program("return x @ self.linear.weight.t()"),
    within_a_sample=program("y = x.view(-1, 2, 2)\nreturn y @ y.transpose(1, 2)"),
    points_of_a_sample=program("y = x.view(-1, 2, 2)\nreturn torch.cdist(y, y) @ y.transpose(-1, -2)"),
    row_by_row=program("return torch.stack([row.view(2, 2) @ row.view(2, 2).t() for row in x])"),
    by_index=program("y = x.view(-1, 2, 2)\nreturn torch.stack([y[i] @ y[i].t() for i in range(len(y))])"),
    diagonal=program("return torch.diag(self.linear(x) @ x.t())"),
    batched_einsum=program("return torch.einsum('bi,bj->bij', x, x)"),
    against_prototypes=program("return (x[:, None] - self.linear.weight[None]).norm(dim=2)"),
    after_the_call=program("return self.linear(x)", "agree(model(x) @ x.t(), net(x) @ x.t())"),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
