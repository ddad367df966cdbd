"""`train.profile`: the trace, and the split of a step's time."""

import json
import re

import pytest

from raylm.training.events import Notice
from raylm.training.profiling import PHASES, split_of_step, steps_to_trace
from tests.support import assert_same_weights, results


def notices(workshop):
    return "\n".join(event.text for event in workshop.events if isinstance(event, Notice))


def traced_names(run, name):
    return [event.get("name") for event in json.loads((run.place / "profile" / name).read())["traceEvents"]]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_trace_holds_its_steps_and_changes_no_result(workshop, workers):
    plain = workshop.trained(workers=workers)
    run = workshop.train(changes={"train.profile": [4, 5]}, workers=workers)
    assert_same_weights(run.final, plain.final)
    assert results(run) == results(plain)

    names = traced_names(run, "trace-steps-4-5.json")
    assert sorted(name for name in names if name.startswith("raylm/step")) == ["raylm/step 4", "raylm/step 5"]
    assert "aten::mm" in names and ("gloo:all_reduce" in names) == (workers > 1)
    assert re.findall(r"^  (\w+) +[\d,.]+ ms", notices(workshop), re.MULTILINE) == [*PHASES, "other"]


@pytest.mark.slow
def test_a_run_that_is_stopped_writes_what_it_has_traced_to_its_store(workshop, s3):
    run = workshop.train(changes={"train.profile": [2, 40], "run.dir": s3("traced")}, stop_at=2)
    assert "raylm/step 2" in traced_names(run, "trace-steps-2-2.json")
    assert "will cover only steps 2 to 12" in notices(workshop)


@pytest.mark.parametrize(
    ("setting", "done", "steps", "warning"),
    [
        (2, 0, range(4, 6), None),
        (2, 50, range(54, 56), None),
        (2, 197, range(199, 201), None),
        (5, 197, range(198, 201), "only steps 198 to 200"),
        ((1, 1), 0, range(1, 2), None),
        ((300, 310), 0, range(0), "trains steps 1 to 200. Nothing will be traced"),
        ((3, 5), 50, range(0), "trains steps 51 to 200. Nothing will be traced"),
        ((5, 3), 0, range(0), "Nothing will be traced"),
        (1, 200, range(0), "no step is left"),
        ((1, 200), 0, range(1, 101), "100 steps at most"),
    ],
)
def test_steps_that_cannot_be_traced_are_warned_of(setting, done, steps, warning):
    found_steps, found_warning = steps_to_trace(setting, done, total=200)
    assert found_steps == steps
    assert warning in found_warning if warning else found_warning is None


@pytest.mark.parametrize(
    ("on_gpu", "category", "product", "collective"),
    [(False, "cpu_op", "aten::mm", "gloo:all_reduce"), (True, "kernel", "gemm", "ncclDevKernel_AllReduce")],
)
def test_only_a_collective_that_hides_behind_nothing_counts_as_exchange(on_gpu, category, product, collective):
    phases = [("step 1", 0, 100), ("data", 0, 5), ("forward", 5, 25), ("backward", 25, 80), ("exchange", 80, 84)]
    spans = [("user_annotation", f"raylm/{name}", start, end) for name, start, end in [*phases, ("optimizer", 84, 97)]]
    spans += [(category, product, 25, 60), (category, product, 30, 40)]
    spans += [(category, collective, 50, 80), (category, collective, 81, 83), (category, collective, 110, 150)]
    events = [
        {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": end - start} for kind, name, start, end in spans
    ]
    expected = {"data": 5, "forward": 20, "backward": 35, "exchange": 24, "optimizer": 13, "other": 3}
    assert split_of_step(events, on_gpu=on_gpu) == expected
