from tests.rules.replication.programs import each, program

RULE = "packed-length"
PACK = "packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True)\n"
UNPACK = "states, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)\n"


def reader(forward):
    return program(
        forward,
        "x, lengths = torch.randn(4, 7, 4).cuda(), torch.tensor([7, 5, 3, 2])\n"
        "agree(model(x, lengths), net(x, lengths))",
        setup="self.rnn = nn.GRU(4, 4, batch_first=True)",
        above="from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence",
        signature="x, lengths",
    )


@each(
    returned=reader(PACK + UNPACK + "return states"),
    through_layers=reader(PACK + UNPACK + "return {'tags': F.log_softmax(self.linear(states), -1)}"),
    masked=reader(PACK + UNPACK + "return (states * x.ne(0)).sum(1)"),
    classes_first=reader(PACK + UNPACK + "return self.linear(states).permute(0, 2, 1)"),
    sorted_and_put_back=reader(
        "lengths, order = lengths.sort(descending=True)\n"
        + PACK.replace("(x,", "(x[order],")
        + UNPACK
        + "return states[order.argsort()]"
    ),
    one_variable=reader(
        """
        x = pack_padded_sequence(x, lengths.cpu(), True)
        x, _ = self.rnn(x)
        return nn.utils.rnn.pad_packed_sequence(x, True)[0]
        """
    ),
)
def test_fixed(two_gpus, case):
    two_gpus.fixed(case, RULE, "unsafe")


@each(
    pooled=reader(PACK + UNPACK + "return states.sum(1) / lengths.cuda().unsqueeze(1)"),
    pooled_over_the_last_dimension=reader(PACK + UNPACK + "return states.transpose(1, 2).sum(-1)"),
    first_step=reader(PACK + UNPACK + "return self.linear(states[:, 0])"),
    given=reader(PACK + UNPACK.replace("True", "True, total_length=7") + "return states"),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)
