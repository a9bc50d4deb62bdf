"""Modules that work under DataParallel, and that no rule may report."""


def test_sample(two_gpus):
    two_gpus.sample_left_alone("look_alikes")
