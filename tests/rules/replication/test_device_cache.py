from tests.helpers import findings
from tests.rules.replication.programs import each, module, program

RULE = "device-cache"


def cached(forward, **more):
    """The bare model fills the cache first, since which replica would is left to chance."""
    return program(forward, "want = net(x)\nagree(model(x), want)", **more)


@each(
    of_the_file=cached(
        "if x.size(1) not in GRIDS: GRIDS[x.size(1)] = torch.ones(4).cuda()\nreturn x + GRIDS[x.size(1)]",
        above="GRIDS = {}",
    ),
    of_the_module=cached(
        """
        key = x.size(1), x.dtype
        if key not in self.ramps:
            ramp = torch.arange(4, device=x.device)
            self.ramps[key] = ramp * 2
        return x + self.ramps[key]
        """,
        setup="self.ramps = {}",
    ),
    in_a_helper=cached(
        "return x * mask(4, x.device)",
        above="""
        MASKS = dict()
        def mask(size, device):
            if MASKS.get(size) is None:
                MASKS[size] = torch.ones(size).to(device)
            return MASKS[size]
        """,
    ),
)
def test_fixed(two_gpus, case):
    two_gpus.fixed(case, RULE)


def test_a_global_that_is_set_once_is_reported(two_gpus):
    forward = "global MASK\nif MASK is None: MASK = torch.ones(4).cuda()\nreturn x * MASK"
    two_gpus.reported(cached(forward, above="MASK = None"), RULE)


def test_an_lru_cache_is_reported(two_gpus):
    above = "import functools\n@functools.lru_cache(None)\ndef mask(size): return torch.ones(size).cuda()"
    two_gpus.reported(cached("return x * mask(4)", above=above), RULE)


@each(
    keyed=cached("if x.device not in C: C[x.device] = x.new_ones(4)\nreturn x + C[x.device]", above="C = {}"),
    moved_at_each_use=cached(
        "if 4 not in C: C[4] = x.new_ones(4)\nreturn x + C[4].to(x.device)", above="C = {}"
    ),
    local=cached("c = {}\nif 4 not in c: c[4] = x.new_ones(4)\nreturn x + c[4]"),
    lru_cache_with_a_device=cached(
        "return x * mask(x.device)",
        above="from functools import cache\n@cache\ndef mask(where): return torch.ones(4, device=where)",
    ),
)
def test_look_alikes(two_gpus, case):
    two_gpus.left_alone(case)


def test_cache_by_device_is_not_reported():
    case = module("self.masks = {}", "self.masks[x.device] = x.new_ones(4); return x")
    assert not findings(case)
