"""The parts of raylm.cluster that need no running cluster, and the shipped cluster.yaml."""

import logging
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from raylm.cluster import logs, reaper, supervisor
from raylm.cluster.internals import NodeType
from raylm.cluster.resources import WorkerResources
from raylm.errors import RaylmError, UserError
from raylm.settings.config import ClusterSettings
from tests.support import ROOT

HEAD = NodeType({"CPU": 8}, max_count=1)
GPU_NODE = NodeType({"CPU": 16, "GPU": 4}, max_count=1)


def fit(present, possible=(), is_private=False, device="auto", **settings):
    """Return the least and the most workers, the resources of each, and how many the cluster could hold."""
    settings = ClusterSettings(device=device, **settings)
    found = WorkerResources.for_nodes(settings, present=present, possible=list(possible), is_private=is_private)
    return found.min_workers, found.max_workers, found.per_worker, found.capacity


def test_workers_and_their_resources():
    assert fit([HEAD]) == (1, 1, {"CPU": 8}, 1)
    assert fit([HEAD], workers=3) == (3, 3, {"CPU": 2}, 4)
    assert fit([NodeType({"CPU": 2}, 1)], is_private=True, workers=3) == (3, 3, {"CPU": 0.66}, 3)
    assert fit([HEAD, GPU_NODE, GPU_NODE]) == (8, 8, {"CPU": 1, "GPU": 1}, 8)
    assert fit([HEAD], possible=[HEAD, GPU_NODE._replace(max_count=3)]) == (4, 4, {"CPU": 1, "GPU": 1}, 12)
    assert fit([GPU_NODE], workers=0, gpus_per_worker=0.3) == (1, 1, {"CPU": 1, "GPU": 0.3}, 12)


@pytest.mark.parametrize(
    ("possible", "settings", "expected"),
    [
        ([], {"workers": 9}, "this cluster holds 8"),
        ([], {"device": "cuda"}, "no GPU"),
        ([HEAD, GPU_NODE], {"workers": (5, 8)}, "can grow to hold 4"),
        ([HEAD, GPU_NODE], {"workers": 2, "gpus_per_worker": 0.5}, "cannot share a GPU"),
    ],
)
def test_what_can_never_be_met_is_rejected(possible, settings, expected):
    with pytest.raises(UserError, match=expected):
        fit([HEAD], possible, **settings)


def supervise_attempts(job, monkeypatch, results):
    """Run the supervisor on attempts that end with these results. Each attempt removes its result from the list."""
    attempt = SimpleNamespace(run=lambda: results.pop(0))
    monkeypatch.setattr(supervisor, "_Attempt", lambda *arguments, **options: attempt)
    resources = WorkerResources(min_workers=1, max_workers=1, per_worker={}, threads=1, is_private=True, capacity=1)
    return supervisor.supervise(job, lambda event: None, threading.Event(), resources)


def test_failures_that_follow_a_new_checkpoint_use_up_no_retries(workshop, monkeypatch):
    died_after_saving = supervisor.AttemptResult(saved_checkpoint=True)
    results = [died_after_saving] * 9 + [supervisor.AttemptResult(finished=True, exited_cleanly=True)]
    assert supervise_attempts(workshop.job(), monkeypatch, results)
    assert results == []


def test_failures_without_progress_use_up_the_retries(workshop, monkeypatch):
    died = supervisor.AttemptResult(cause="it died")
    results = [supervisor.AttemptResult(saved_checkpoint=True), died, died, died, died]
    with pytest.raises(RaylmError, match=r"died 4 times.*it died"):
        supervise_attempts(workshop.job(), monkeypatch, results)
    assert len(results) == 1


def test_rays_log_records_go_to_the_file_alone_and_only_inside_the_block(capfd):
    names = ["ray", "ray.tune.tune", "ray.data._internal.execution"]
    handlers_before = list(logging.getLogger("ray.data").handlers)
    with logs.logging_to(Path("ray.log")):
        for name in names:
            logging.getLogger(name).warning("chatter")
        logging.getLogger("another.library").warning("not from Ray")

    lines = Path("ray.log").read_text().splitlines()
    assert [line.partition("WARNING ")[2] for line in lines] == [f"{name}: chatter" for name in names]
    assert "chatter" not in capfd.readouterr().err
    assert logging.getLogger("ray.data").handlers == handlers_before


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("raylm.cluster.supervisor", {"torch"}), ("raylm.cluster.mailbox, raylm.training.events", {"torch", "pandas"})],
)
def test_the_driver_and_the_mailbox_import_nothing_needless(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert unwanted.isdisjoint(imported)


def test_without_workers_no_command_imports_ray(workshop):
    recipe = workshop.recipe_file(changes={"train.steps": 2, "data.cache_dir": "cache"})
    run = str(Path("out").absolute())
    Path("commands.py").write_text(f"""
import sys
from raylm.cli import main

for words in (["prepare", {recipe!r}], ["pretrain", {recipe!r}, "run.dir=out"], ["evaluate", {run!r}]):
    try:
        main([*words, "cluster.workers=0"])
    except SystemExit as exit:
        assert not exit.code, words
    assert "ray" not in sys.modules, words
""")
    subprocess.run([sys.executable, "commands.py"], check=True)
    assert Path("out/final/model.safetensors").exists()


def test_the_reaper_picks_only_the_agents_of_its_own_session():
    def process(command, open_file):
        return SimpleNamespace(cmdline=command.split, open_files=lambda: [SimpleNamespace(path=open_file)])

    own_log = "/ray/session_a/logs/dashboard_agent.log"
    assert reaper.is_agent_of("session_a", process("ray::DashboardAgent", own_log))
    assert reaper.is_agent_of("session_a", process("python /lib/ray/dashboard/agent.py --log-dir=/ray/session_a", ""))
    assert not reaper.is_agent_of("session_b", process("ray::DashboardAgent", own_log))
    assert not reaper.is_agent_of("session_a", process(f"less {own_log}", own_log))


def test_cluster_yaml_is_valid_pinned_closed_and_trains_on_gpus(monkeypatch):
    import ray
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    for image in ("image", "head_image"):
        assert f":{ray.__version__}-" in config["docker"][image]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["auth_mode"] == "token"

    node_types = config["available_node_types"]
    assert node_types["gpu"]["min_workers"] == 0
    head = NodeType(node_types["head"]["resources"], max_count=1)
    gpu = NodeType(node_types["gpu"]["resources"], max_count=node_types["gpu"]["max_workers"])
    for name, value in re.findall(r"(RAYLM_\w+)=([^'\s]+)", " ".join(config["docker"]["run_options"])):
        monkeypatch.setenv(name, value)
    found = WorkerResources.for_nodes(ClusterSettings(), present=[head], possible=[head, gpu], is_private=False)
    assert (found.on_gpus, found.min_workers, found.max_workers, found.capacity) == (True, 1, 4, 4)
