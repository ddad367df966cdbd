"""Jobs and runs on a cluster that is there already, and whose nodes come and go."""

import shutil
import time
from pathlib import Path

import pytest
import yaml

import raylm
from raylm.storage import Place
from tests.clusters import Gates, LocalCluster, raylm_command
from tests.support import ROOT, assert_same_weights, column, free_port, results, wait_until

pytestmark = pytest.mark.ray
shared_head = pytest.mark.xdist_group("head")
FORTY = {"train.steps": 40, "train.checkpoint_every": 10, "train.eval_every": 20}
PRETRAIN = ["python", "pipelines/pretrain.py"]


@pytest.fixture(scope="module")
def head():
    with LocalCluster(cpus=1) as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    yield head
    wait_until(lambda: not head.busy_workers(), 60)


def with_relative_paths(workshop, folder):
    shutil.copy(workshop.corpus, folder / "corpus.jsonl")
    workshop.recipe_file(name=folder / "mine.yaml")
    return [*PRETRAIN, "mine.yaml", "data.path=corpus.jsonl", "data.cache_dir=null", "cluster.workers=auto"]


@shared_head
def test_a_job_on_a_head_that_was_started_in_the_checkout(workshop, cluster):
    """User report 26."""
    output = cluster.submit(*with_relative_paths(workshop, cluster.checkout)).ends_with(0)
    (folder,) = (cluster.checkout / "runs").iterdir()
    assert output.index(f"Output      {folder.parent}") < output.index("Joining the Ray cluster")
    assert results(raylm.Run(Place.of(folder))) == results(workshop.trained())
    assert_same_weights(folder / "final", workshop.trained().final)


@shared_head
def test_a_job_with_a_working_dir_outlives_its_upload(workshop, cluster, tmp_path):
    shutil.copytree(ROOT / "pipelines", "pipelines")
    words = with_relative_paths(workshop, tmp_path)
    output = cluster.submit(*words, working_dir=tmp_path).ends_with(0)
    (folder,) = (Path.home() / "raylm/runs").iterdir()
    assert f"Output      {folder.parent}" in output
    assert results(raylm.Run(Place.of(folder))) == results(workshop.trained())
    assert_same_weights(folder / "final", workshop.trained().final)
    Path(".gitignore").write_text("corpus.jsonl")
    assert "leaves out all that .gitignore names" in cluster.submit(*words, working_dir=tmp_path).ends_with(1)


@shared_head
def test_what_can_never_work_is_not_tried_again(workshop, cluster):
    gates = Gates()
    words = ["pretrain", workshop.recipe_file(changes=gates.settings), f"cluster.address={cluster.address}"]
    assert "cluster.workers=9 can never start" in raylm_command(*words, "cluster.workers=9").ends_with(2)
    (gates.folder / "bug-3").touch()
    output = raylm_command(*words, "cluster.workers=1").ends_with(1)
    assert "ZeroDivisionError: a bug in the family" in output and output.count("Training from step 0") == 1


@shared_head
def test_a_whole_run_on_s3(workshop, cluster, s3):
    Place.of(s3("whole/corpus.jsonl")).write(Path(workshop.corpus).read_bytes())
    places = [
        f"{key}={s3(f'whole/{name}')}"
        for key, name in [("data.path", "corpus.jsonl"), ("data.cache_dir", "cache"), ("run.dir", "run")]
    ]
    words = ["pretrain", workshop.recipe_file(), *places, f"cluster.address={cluster.address}", "cluster.workers=1"]
    raylm_command(*words).ends_with(0)
    run = raylm.Run(Place.of(s3("whole/run")))
    assert results(run) == results(workshop.trained())
    assert_same_weights(run.final, workshop.trained().final)
    assert raylm.load(run).generate("the").startswith("the")


@shared_head
def test_a_run_shrinks_and_grows_with_its_cluster(workshop, cluster):
    """A node is lost without warning, another comes, and that one is preempted."""
    gates, node = Gates(15, 23, 32), cluster.add_node()
    words = [workshop.recipe_file(changes=FORTY | gates.settings), "run.dir=out", "cluster.workers=[1,2]"]
    with raylm_command("pretrain", *words, f"cluster.address={cluster.address}", "cluster.max_failures=1") as command:
        gates.reached(15, 2, command)
        node.kill()
        gates.open(15)
        gates.reached(23, 1, command)
        node = cluster.add_node()
        command.says("Saving, then growing")
        time.sleep(1)
        gates.open(23)
        gates.reached(32, 2, command)
        cluster.drain(node)
        command.says("is being taken away")
        time.sleep(1)
        gates.open(32)
        output = command.ends_with(0)
    node.kill()
    for line in ("step 0 on 2", "step 10 on 1", "step 24 on 2", "step 33 on 1"):
        assert f"{line} worker" in output
    run = raylm.Run(Place.of("out"))
    assert column(run, "step") == list(range(1, 41))
    assert_same_weights(run.final, workshop.train(changes=FORTY).final, 1e-4)


def test_a_job_scales_a_cluster_up_from_zero_workers(workshop, tmp_path):
    port, head_id = free_port(), "f" * 51 + "00000"
    flags = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"]
    steps = ["initialization", "setup", "head_setup", "worker_setup"]
    config = {
        "cluster_name": "fake",
        "max_workers": 2,
        **{f"{step}_commands": [] for step in [*steps, "head_start_ray", "worker_start_ray"]},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "head_node_id": head_id,
            **dict.fromkeys(flags, True),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 2},
        },
    }
    Path("fake.yaml").write_text(yaml.safe_dump(config))
    environment = dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], head_id)
    environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "RAYLM_WORKERS": "2"}
    recipe = yaml.safe_load(workshop.config().to_yaml())
    del recipe["cluster"]  # The cluster's own defaults decide.
    Path("mine.yaml").write_text(yaml.safe_dump(recipe))
    with LocalCluster(0, f"--autoscaling-config={tmp_path}/fake.yaml", port=port, **environment) as cluster:
        output = cluster.submit(*PRETRAIN, tmp_path / "mine.yaml", f"run.dir={tmp_path}/out").ends_with(0)
    assert "Waiting for the autoscaler to make room for 2 workers of 1 CPU" in output
    assert_same_weights("out/final", workshop.trained(workers=2).final)
