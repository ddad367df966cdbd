"""Jobs and runs on a cluster that is there already, and whose nodes come and go.

Each start of Ray Train costs many seconds, so a test here checks several things on one run.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import yaml

import raylm
from raylm.cluster.resources import DATA_NODE_LABEL
from raylm.storage import Place
from tests.clusters import Command, Gates, LocalCluster, MetadataService, raylm_command
from tests.recordings import write_audio_folder
from tests.support import ROOT, assert_same_weights, column, free_port, results, wait_until
from tests.without_tune import in_process_tune

pytestmark = pytest.mark.ray
shared_head = pytest.mark.xdist_group("head")
FORTY_STEPS = {"train.steps": 40, "train.checkpoint_every": 10, "train.eval_every": 20}
# A job whose recipe, corpus and cache all have paths relative to the folder in which it runs.
PRETRAIN_JOB = ["python", "pipelines/pretrain.py", "mine.yaml", "data.path=corpus.jsonl", "data.cache_dir=null"]
FAKE_HEAD_ID = "f" * 51 + "00000"  # The id that Ray's fake node provider expects of the head.


@pytest.fixture(scope="module")
def head():
    with LocalCluster(cpus=1) as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    """The shared cluster. A test fails if it leaves actors behind there."""
    yield head
    wait_until(head.is_idle, 60)


def write_job_files(workshop, folder):
    """Write the corpus and the recipe of PRETRAIN_JOB. The recipe leaves the cluster settings at their defaults."""
    shutil.copy(workshop.corpus, folder / "corpus.jsonl")
    recipe = yaml.safe_load(workshop.config().to_yaml())
    del recipe["cluster"]
    recipe.pop("run", None)
    (folder / "mine.yaml").write_text(yaml.safe_dump(recipe))


@shared_head
def test_a_job_with_a_working_dir_outlives_its_upload(workshop, cluster, tmp_path):
    shutil.copytree(ROOT / "pipelines", "pipelines")
    write_job_files(workshop, tmp_path)
    output = cluster.submit(*PRETRAIN_JOB, working_dir=tmp_path).ends_with(0)
    (folder,) = (Path.home() / "raylm/runs").iterdir()
    assert f"Output      {folder.parent}" in output
    assert results(raylm.Run(Place.of(folder))) == results(workshop.trained())
    assert_same_weights(folder / "final", workshop.trained().final)

    Path(".gitignore").write_text("corpus.jsonl")
    output = cluster.submit(*PRETRAIN_JOB, working_dir=tmp_path).ends_with(1)
    assert "leaves out all that .gitignore names" in output


@shared_head
def test_more_workers_than_can_ever_start_are_rejected(workshop, cluster):
    words = [workshop.recipe_file(), f"cluster.address={cluster.address}", "cluster.workers=9"]
    assert "cluster.workers=9 can never start" in raylm_command("pretrain", *words).ends_with(2)


@shared_head
def test_a_run_on_s3_shrinks_and_grows_with_its_cluster_but_a_bug_is_not_retried(workshop, cluster, cli, s3):
    """A node is lost without warning, another comes, and that one gets a spot notice. Then the family has a bug."""
    gates = Gates(15, 23, 32)
    gates.add_bug(39)
    corpus = s3("elastic/corpus.jsonl")
    run_folder = s3("elastic/run")
    run = raylm.Run(Place.of(run_folder))
    Place.of(corpus).write(Path(workshop.corpus).read_bytes())
    places = [f"data.path={corpus}", f"data.cache_dir={s3('elastic/cache')}", f"run.dir={run_folder}"]
    words = ["pretrain", workshop.recipe_file(changes=FORTY_STEPS | gates.settings), *places]
    elastic = [f"cluster.address={cluster.address}", "cluster.workers=[1,2]", "cluster.max_failures=1"]

    node = cluster.add_node(GLOO_SOCKET_IFNAME="")  # raylm has to choose this node's interface.
    with raylm_command(*words, *elastic, RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="1") as command:
        gates.reached(15, 2, command)
        # A save to a store goes on in the background, and these few steps take less time than it does.
        wait_until(lambda: not run.checkpoints.of(10).fault())
        node.kill()
        gates.open(15)

        gates.reached(23, 1, command)
        node = cluster.add_node()
        command.says("Saving, then growing")
        time.sleep(1)  # The request to stop has to travel through the mailbox to the workers.
        gates.open(23)

        gates.reached(32, 2, command)
        with MetadataService() as service, cluster.watch_for_spot_notice(service) as watcher:
            watcher.says("Watching for a spot notice")
            assert "is being taken away" not in command.output
            service.give_notice(seconds=300)
            assert "Ray is draining it" in watcher.ends_with(0)
        command.says("is being taken away")
        time.sleep(1)
        gates.open(32)
        output = command.ends_with(1)
    node.kill()

    assert gates.gloo_interfaces(15) == [os.environ["GLOO_SOCKET_IFNAME"]] * 2
    for start in ("step 0 on 2", "step 10 on 1", "step 24 on 2", "step 33 on 1"):
        assert output.count(f"{start} worker") == 1, output
    # The checkpoint at step 33 gave the run its one retry back, so it was the kind of error that ended it.
    assert "a restart would repeat" in output
    assert "ZeroDivisionError: a bug in the family" in output

    gates.remove_bug(39)
    assert cli(*words).status == 0
    assert column(run, "step") == list(range(1, 41))
    assert_same_weights(run.final, workshop.train(changes=FORTY_STEPS).final, 1e-4)
    assert raylm.load(run).generate("the").startswith("the")


@shared_head
def test_check_visits_each_kind_of_node_and_trains_on_all_workers(workshop, cluster):
    words = [workshop.recipe_file(changes={"optim.name": "muon"}), f"cluster.address={cluster.address}"]
    node = cluster.add_node(cpus=2)
    try:
        output = raylm_command("check", *words, "cluster.workers=2", "cluster.threads=1").ends_with(0)
    finally:
        node.kill()
    rows = [" ".join(line.split()) for line in output.splitlines()]
    for node in ("1 CPU", "2 CPUs"):
        for check in ("storage", "device cpu ok", "fast path head_loss ok"):
            assert any(row.startswith(f"{node} {check}") for row in rows), output
    assert "gloo on 2 workers" in output and "(fp32, 2 workers, random ids)" in output


@shared_head
def test_a_comparison_on_two_nodes_gives_the_scores_of_one_in_this_process(workshop, cluster):
    recipe = workshop.recipe_file(changes={"optim.schedule": "wsd", "train.micro_batch_size": None})
    words = [recipe, "compare.flops=[5e7,1e8]", "compare.seeds=1", "compare.lr_trials=1", "compare.lr_extensions=0"]
    words.append("train.eval_rows=7")
    with in_process_tune():
        expected = raylm.compare(*words, "run.dir=here")

    on_ray = [
        sys.executable,
        ROOT / "pipelines/compare.py",
        *words,
        "run.dir=out",
        f"cluster.address={cluster.address}",
    ]
    node = cluster.add_node(cpus=1)
    try:
        output = Command(*on_ray).ends_with(0)
    finally:
        node.kill()
    assert "Training 2 runs at a time" in output
    runs = json.loads(Path("out/results.json").read_text())["runs"]
    assert [run["bits_per_byte"] for run in runs] == list(expected.runs["bits_per_byte"])


@shared_head
def test_a_gpu_that_torch_cannot_use_is_reported_whether_its_node_is_late_or_up(workshop, cluster):
    import torch

    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    words = ["pretrain", workshop.recipe_file(), f"cluster.address={cluster.address}", "cluster.workers=1"]
    words.append("cluster.autoscales=true")

    with raylm_command(*words, "cluster.device=cuda", "run.dir=late") as late:
        late.says("Waiting for the autoscaler")
        with cluster.add_node(gpus=1):
            outputs = [late.ends_with(2)]
            outputs.append(raylm_command(*words, "cluster.device=auto", "data.cache_dir=unused").ends_with(2))

    for output in outputs:
        assert "Ray offers a GPU on the node" in output
        assert "Traceback" not in output and "Restarting" not in output
    assert not Path("unused").exists()


@shared_head
def test_data_is_prepared_only_on_the_nodes_that_are_labelled_for_it(cluster):
    Path("where.py").write_text(f"""
import ray
from raylm.cluster.session import Cluster
from raylm.settings.config import ClusterSettings

with Cluster(ClusterSettings(address={cluster.address!r})) as cluster:
    print("Ran on", *set(cluster.map(lambda item: ray.get_runtime_context().get_node_id(), range(8))), "alone")
""")
    with cluster.add_node(labels=DATA_NODE_LABEL) as node, Command(sys.executable, "where.py") as command:
        node_id = node.output.partition("started as")[2].split()[0]
        assert f"Ran on {node_id} alone" in command.ends_with(0)


@shared_head
def test_recordings_are_encoded_on_the_cluster_and_a_gpu_keeps_its_actor(cluster):
    write_audio_folder("clips")
    Path("encode.py").write_text(f"""
import os, raylm
from raylm.cluster.mapping import map_in_order
from raylm.cluster.session import Cluster
from raylm.data.build import speech_stage
from raylm.settings.config import ClusterSettings

speech_stage.LOCAL_CODEC2_BYTES = 0
speech_stage.TASK_BYTES = 4000
settings = ["data.path=clips", "cluster.address={cluster.address}", "cluster.device=cpu"]
print("Identity", raylm.prepare("rwkv7-speech", *settings).identity)
with Cluster(ClusterSettings(address={cluster.address!r})) as cluster:
    cluster.connect()
    places = set(map_in_order(lambda item: (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]), range(4), gpus=1))
    print("Devices", [device for _, device in places])
""")
    with cluster.add_node(gpus=1), Command(sys.executable, "encode.py") as command:
        output = command.ends_with(0)
    in_process = raylm.prepare("rwkv7-speech", "data.path=clips", "data.cache_dir=here", "cluster.workers=0")
    assert f"Identity {in_process.identity}" in output
    assert "Devices ['0']" in output


@shared_head
def test_the_spot_watcher_needs_a_worker_node_and_never_drains_the_head(cluster):
    def refuses():  # A node that an earlier test killed may count as alive for a moment.
        with MetadataService() as service, cluster.watch_for_spot_notice(service) as watcher:
            wait_until(lambda: "Watching" in watcher.output or watcher.process.poll() is not None)
            return watcher.process.poll() == 2 and "has no worker node" in watcher.output

    assert wait_until(refuses, 60)


def fake_autoscaler_config(port):
    """A cluster file for a head without CPUs, whose autoscaler starts up to two worker nodes on this machine."""
    return {
        "cluster_name": "fake",
        "max_workers": 2,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "head_node_id": FAKE_HEAD_ID,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {"CPU": 1, "object_store_memory": 10**8},
                "labels": DATA_NODE_LABEL,
                "node_config": {},
                "max_workers": 2,
            },
        },
        # The autoscaler requires the remaining keys.
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [],
        "worker_start_ray_commands": [],
    }


def test_a_job_in_the_heads_checkout_scales_the_cluster_up_from_zero_workers(workshop, tmp_path):
    """As under cluster.yaml, the head was started in the checkout, and its environment gives the number of workers."""
    port = free_port()
    Path("fake.yaml").write_text(yaml.safe_dump(fake_autoscaler_config(port)))
    environment = {
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_ID,
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_OVERRIDE_LABELS": json.dumps(DATA_NODE_LABEL),
        "RAYLM_WORKERS": "2",
    }
    with LocalCluster(0, f"--autoscaling-config={tmp_path}/fake.yaml", port=port, **environment) as cluster:
        write_job_files(workshop, cluster.checkout)
        output = cluster.submit(*PRETRAIN_JOB).ends_with(0)

        (folder,) = (cluster.checkout / "runs").iterdir()
        assert output.index(f"Output      {folder.parent}") < output.index("Joining the Ray cluster")
        assert "Waiting for the autoscaler to make room for 2 workers of 1 CPU" in output
        assert results(raylm.Run(Place.of(folder))) == results(workshop.trained(workers=2))
        assert_same_weights(folder / "final", workshop.trained(workers=2).final)
