"""Which workers a cluster gives a run, when it is started again, and the shipped cluster.yaml."""

import re
import threading
from types import SimpleNamespace

import pytest
import yaml

from raylm.cluster import supervisor
from raylm.cluster.internals import NodeType
from raylm.cluster.resources import WorkerResources
from raylm.errors import RaylmError, UserError
from raylm.settings.config import ClusterSettings
from tests.support import ROOT

HEAD, GPU_NODE = NodeType({"CPU": 8}, 1), NodeType({"CPU": 16, "GPU": 4}, 1)


def crew(present, possible=(), private=False, **settings):
    found = WorkerResources.for_nodes(
        ClusterSettings(**{"device": "auto"} | settings), private, present, list(possible)
    )
    return found.least, found.most, found.resources, found.capacity


def test_workers_and_their_resources():
    assert crew([HEAD]) == (1, 1, {"CPU": 8}, 1)
    assert crew([HEAD], workers=3) == (3, 3, {"CPU": 2}, 4)
    assert crew([NodeType({"CPU": 2}, 1)], private=True, workers=3) == (3, 3, {"CPU": 0.66}, 3)
    assert crew([HEAD, GPU_NODE, GPU_NODE]) == (8, 8, {"CPU": 1, "GPU": 1}, 8)
    assert crew([HEAD], [HEAD, GPU_NODE._replace(most=3)]) == (4, 4, {"CPU": 1, "GPU": 1}, 12)
    assert crew([GPU_NODE], workers=0, gpus_per_worker=0.3) == (1, 1, {"CPU": 1, "GPU": 0.3}, 12)


@pytest.mark.parametrize(
    ("possible", "settings", "expected"),
    [
        ([], {"workers": 9}, "this cluster holds 8"),
        ([], {"device": "cuda"}, "no GPU"),
        ([HEAD, GPU_NODE], {"workers": (5, 8)}, "can grow to hold 4"),
        ([HEAD, GPU_NODE], {"workers": 2, "gpus_per_worker": 0.5}, "cannot share a GPU"),
    ],
)
def test_what_can_never_be_met_is_refused(possible, settings, expected):
    with pytest.raises(UserError, match=expected):
        crew([HEAD], possible, **settings)


@pytest.mark.parametrize(("saves", "attempts"), [([True] * 9, 10), ([True, False, False, False, False], 4)])
def test_only_failures_without_progress_use_up_the_retries(workshop, monkeypatch, saves, attempts):
    made = []

    def attempt(*_):
        made.append(None)
        is_last = len(made) > len(saves)
        outcome = {"finished": is_last or None, "has_saved": is_last or saves[len(made) - 1], "cause": "it died"}
        return SimpleNamespace(watch=lambda: None, failure=None, asked_to_stop=False, **outcome)

    monkeypatch.setattr(supervisor, "_Attempt", attempt)
    arguments = workshop.job(), lambda event: None, threading.Event(), WorkerResources(1, 1, {}, 1, True, 1)
    if all(saves):
        assert supervisor.supervise(*arguments)
    else:
        with pytest.raises(RaylmError, match="died 4 times"):
            supervisor.supervise(*arguments)
    assert len(made) == attempts


def test_cluster_yaml_is_valid_pinned_closed_and_trains_on_gpus(monkeypatch):
    import ray
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert all(f":{ray.__version__}-" in config["docker"][image] for image in ("image", "head_image"))
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1] and config["auth_mode"] == "token"
    for name, value in re.findall(r"(RAYLM_\w+)=([^'\s]+)", " ".join(config["docker"]["run_options"])):
        monkeypatch.setenv(name, value)
    head, gpu = (NodeType(it["resources"], it["max_workers"] or 1) for it in config["available_node_types"].values())
    assert config["available_node_types"]["gpu"]["min_workers"] == 0
    found = WorkerResources.for_nodes(ClusterSettings(), False, [head], [head, gpu])
    assert (found.on_gpus, found.least, found.most, found.capacity) == (True, 1, 4, 4)
