"""The parts of raylm.cluster that need no running cluster."""

import logging
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from raylm.cluster import logs, preflight, reaper, session, supervisor
from raylm.cluster.internals import NodeType
from raylm.cluster.resources import WorkerResources
from raylm.errors import RaylmError, StorageError, UserError
from raylm.settings.config import ClusterSettings
from raylm.storage import Place, outages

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


def test_far_more_workers_than_cores_are_limited_or_rejected():
    laptop = [NodeType({"CPU": 2}, max_count=1)]
    assert fit(laptop, is_private=True, workers=(1, 256)) == (1, 256, {"CPU": 0.01}, 200)
    with pytest.raises(UserError, match="this cluster holds 200"):
        fit(laptop, is_private=True, workers=256)


def test_threads_are_shared_out_on_each_node():
    node = NodeType({"CPU": 16}, max_count=1)
    assert fit([node] * 8, workers=8) == (8, 8, {"CPU": 16}, 8)
    assert fit([node] * 8, workers=9) == (9, 9, {"CPU": 8}, 16)
    assert fit([NodeType({"CPU": 2}, 1), node, node], workers=4) == (4, 4, {"CPU": 8}, 4)  # A small head sets no limit.
    assert fit([HEAD], possible=[HEAD, node._replace(max_count=4)], workers=4) == (4, 4, {"CPU": 16}, 4)
    assert fit([HEAD], possible=[HEAD, GPU_NODE], device="cpu") == (1, 1, {"CPU": 8}, 3)  # It fits without a GPU node.


def test_an_unknown_autoscaler_uses_the_gpus_that_are_up_and_waits_for_any_others():
    assert fit([HEAD, GPU_NODE, GPU_NODE], autoscales=True)[:3] == (8, 8, {"CPU": 1, "GPU": 1})
    assert fit([HEAD, GPU_NODE], autoscales=True, workers=64)[:3] == (64, 64, {"CPU": 1, "GPU": 1})
    assert fit([HEAD], autoscales=True, device="cuda")[:3] == (1, 1, {"CPU": 1, "GPU": 1})
    assert fit([HEAD], autoscales=True, workers=64)[:3] == (64, 64, {"CPU": 1})


@pytest.mark.parametrize(
    ("present", "autoscales", "requested", "expected"),
    [
        ([HEAD, GPU_NODE], True, None, 2),
        ([HEAD], True, None, 1),
        ([HEAD, GPU_NODE], True, 6, 6),
        ([HEAD, GPU_NODE], False, 6, 2),
        ([HEAD, GPU_NODE], False, 1, 1),
    ],
)
def test_a_sweep_makes_an_unknown_autoscaler_grow_only_on_request(present, autoscales, requested, expected):
    settings = ClusterSettings(device="cuda", workers=2, autoscales=autoscales)
    resources = WorkerResources.for_nodes(settings, present=present, possible=[], is_private=False)
    assert resources.runs_at_once(requested) == expected


@pytest.mark.parametrize(("chosen", "expected"), [(None, "ens5"), ("ib0", "ib0")])
def test_gloo_gets_its_interface_before_the_process_group_forms(chosen, expected, monkeypatch):
    from ray.train.torch import TorchConfig

    from raylm.cluster.torch_backend import PreparingTorchConfig

    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    if chosen:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", chosen)
    monkeypatch.setattr(preflight, "local_interfaces", lambda: {"127.0.0.1": "lo", "10.0.0.7": "ens5"})
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "10.0.0.7")
    seen = []
    monkeypatch.setattr(TorchConfig().backend_cls, "on_start", lambda *_: seen.append(os.environ["GLOO_SOCKET_IFNAME"]))

    workers = SimpleNamespace(execute=lambda function: [function()], get_resources_per_worker=lambda: {"CPU": 1})
    config = PreparingTorchConfig()
    config.backend_cls().on_start(workers, config)
    assert seen == [expected]


@pytest.mark.parametrize(("cuda", "expected"), [(None, "Install a CUDA build"), ("13.0", "driver for CUDA 13.0")])
def test_a_trial_that_was_given_a_gpu_does_not_fall_back_to_the_cpu(cuda, expected, workshop, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", cuda)
    settings = ClusterSettings(device="auto", workers=0)
    cluster = session.Cluster(settings, needs_ray=True)
    cluster.worker_resources = WorkerResources.for_nodes(settings, present=[GPU_NODE], possible=[], is_private=False)
    with pytest.raises(UserError, match=expected):
        cluster.train_function()(workshop.job(), lambda event: None, threading.Event())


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


def test_saving_rays_log_does_not_wait_for_a_store_that_is_out(monkeypatch):
    def request():
        raise outages.Outage("503")

    def write(self, content):
        with pytest.raises(outages.Outage):
            outages.patiently("a store that is out", request)
        raise StorageError("Cannot write it.")

    monkeypatch.setattr(Place, "write", write)
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: pytest.fail("It waits.")))
    cluster = session.Cluster(ClusterSettings(workers=0))
    cluster.connect(log_to=Place.of("."))
    with cluster._collecting_logs():
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("raylm.cluster.supervisor", {"torch"}), ("raylm.cluster.mailbox, raylm.training.events", {"torch", "pandas"})],
)
def test_the_driver_and_the_mailbox_import_nothing_needless(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert unwanted.isdisjoint(imported)


@pytest.mark.slow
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
