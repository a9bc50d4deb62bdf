"""`pytest --virtual-gpus N` runs a project's tests, and the processes that they start, on virtual GPUs."""

from __future__ import annotations

import os

import pytest

from . import activation, environment


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("migrate-ddp").addoption(
        "--virtual-gpus", type=int, metavar="N", help="run the tests on N virtual CUDA devices"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Activates the GPUs before any conftest.py runs, since one may ask torch for its devices."""
    gpus = early_config.known_args_namespace.virtual_gpus
    if gpus is None:
        return
    try:
        variables = environment(gpus, os.environ)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        activation.activate()
    except (ValueError, activation.VirtualGpuError) as error:
        raise pytest.UsageError(str(error)) from error


def pytest_report_header(config: pytest.Config) -> list[str]:
    gpus = config.getoption("virtual_gpus")
    return [] if gpus is None else [f"virtual GPUs: {gpus} (emulated on the CPU)"]
