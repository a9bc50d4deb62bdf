"""Side effects, shared randomness and the ways in which a job stops, on two CPU ranks."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.launching import PROGRAMS, run


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    run([PROGRAMS / "job_cases.py"], folder, PYTHONPATH=str(Path(__file__).parents[2]))
    return folder


def text(job, stream):
    return "".join((job / f"{stream}{rank}").read_text() for rank in range(2))


def reports(job):
    assert json.loads((job / "codes.json").read_text()) == [0, 0], text(job, "stderr")
    return [json.loads((job / f"report{rank}.json").read_text()) for rank in range(2)]


def shared_report(job):
    first, second = reports(job)
    assert first == second
    return first


def test_unseeded_ranks_share_their_draws_but_replicas_do_not(jobs):
    first, second = shared_report(jobs / "unseeded")["inside"]
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_writes_happen_once_and_are_complete_when_read(jobs):
    assert shared_report(jobs / "slow_rank_and_slow_write")[:4] == [1, "1,2\n", "zipped", "typed on rank 0"]


def test_output_appears_once_and_a_child_process_stays_out_of_the_job(jobs):
    job = jobs / "console_and_reporters"
    assert shared_report(job) == ["board", "1\n"]
    assert text(job, "stdout") == "to stdout\n"
    assert text(job, "stderr").count("to stderr") == 1
    assert (job / "run.log").read_text() == "ERROR:root:logged\n"


def test_downloads_happen_once_and_datasets_cache_without_waiting(jobs):
    downloaded, batches, cache = shared_report(jobs / "download_and_cache")
    assert downloaded == "fetched"
    assert batches == [[[[0], [1], [2], [3]]]] * 2
    assert cache == [f"{index}.{suffix}" for index in range(4) for suffix in ("npy", "txt")]


def test_parameters_stay_bitwise_equal_when_kernels_are_noisy(jobs):
    assert shared_report(jobs / "noisy_kernels")


def test_hooks_that_a_tracker_adds_on_rank_zero_do_no_harm(jobs):
    assert shared_report(jobs / "hooks_on_one_rank")


def test_a_signal_handler_runs_on_every_rank_and_a_download_draws_alike(jobs):
    assert shared_report(jobs / "signal_handler_and_random_download")[0] == 1


def test_any_ranks_warning_is_shown_once_and_a_stream_waits_for_nobody(jobs):
    job = jobs / "warnings_and_a_stream_that_writes_at_its_own_pace"
    assert shared_report(job) == "line\n"
    assert [text(job, "stderr").count(f"Warning: on {where} rank") for where in ("every", "one")] == [1, 1]


def test_a_caught_error_frees_its_activations(jobs):
    assert shared_report(jobs / "caught_error_frees_its_activations")


def test_ddp_reduces_during_backward_with_few_collectives(jobs):
    events, collectives, names = reports(jobs / "traffic")[0]
    assert events == ["last layer's gradient", "first layer's backward"]
    assert "DistributedDataParallel.forward" in names
    assert collectives <= 5


def test_a_model_is_compiled_once_around_or_inside_the_wrapper(jobs):
    graphs, weights = zip(*shared_report(jobs / "compiled_around_and_inside"), strict=True)
    assert graphs == (0, 1, 1, 1)
    assert weights[0] == weights[1] == weights[2] == weights[3]


def test_a_cache_of_transformers_is_dropped(jobs):
    assert shared_report(jobs / "output_holds_a_cache") == [[6, "Ellipsis"]] * 2


def test_a_shared_value_may_be_long(jobs):
    assert shared_report(jobs / "long_messages") == 5_000_000


def test_a_large_buffer_follows_rank_zero(jobs):
    assert shared_report(jobs / "large_buffer") == [6]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("different_batches", "the ranks held different batches"),
        ("different_batch_sizes", "the ranks took different paths"),
        ("keys_in_another_order", "the order of their keys"),
        ("different_weights", "the ranks held different weights"),
        ("different_weights_late_in_training", "the ranks held different weights"),
        ("forward_writes_a_parameter", "the ranks held different weights"),
        ("different_models", "a model with 10 weights"),
        ("different_paths_under_a_bare_except", "came to ['a backward pass', 'a forward pass"),
        ("one_rank_finishes_early", "another rank failed or finished"),
        ("one_rank_raises", "KeyError: 'missing key'"),
        ("one_rank_raises_into_a_log_file", "KeyError: 'missing key'"),
        ("layer_outside_the_model", "finds in a list or a closure"),
        ("loss_reads_a_stored_tensor", "without passing through its outputs"),
        ("loader_passes_to_a_thread", "with torch's own DataLoader"),
        ("input_is_an_object", "A SimpleNamespace cannot be split"),
        ("output_is_a_number", "returns a float cannot be split"),
    ],
)
def test_stops_with_the_cause(jobs, name, message):
    codes = json.loads((jobs / name / "codes.json").read_text())
    assert message in text(jobs / name, "stderr")
    assert codes[0] != 0
    assert -signal.SIGALRM not in codes, "it hung"
