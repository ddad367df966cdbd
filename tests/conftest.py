"""Keeps every test, and every process that one starts, off the network and out of the user's home."""

import atexit
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

_startup = Path(__file__).parent / "startup"
runpy.run_path(str(_startup / "sitecustomize.py"))

_home = Path(tempfile.mkdtemp(prefix="raylm-home-"))
atexit.register(shutil.rmtree, _home, ignore_errors=True)
(_home / "ray_bootstrap_config.yaml").write_text("{}")  # With this file, Ray probes no cloud's metadata address.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
for _name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "WANDB_", "MLFLOW_", "RAYLM_"))]:
    if _name != "RAYLM_VECTORS":
        del os.environ[_name]
os.environ.update(
    HOME=str(_home),
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    PYTHONPATH=os.pathsep.join(filter(None, [str(_startup), os.environ.get("PYTHONPATH")])),
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    NCCL_SOCKET_IFNAME="lo",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    GCE_METADATA_ROOT="127.0.0.1:9",
    GCE_METADATA_HOST="127.0.0.1:9",
    RAYLM_NODE_CACHE=str(_home / "node"),
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
    RAYLM_DEVICE="cpu",
    TOKENIZERS_PARALLELISM="false",
)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

pytest.register_assert_rewrite("tests.support", "tests.clusters")
from benchmarks import stand_ins  # noqa: E402
from tests import support  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, import only the files that have GPU tests. A GPU machine may lack Ray and other packages."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8")
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    shop = support.Workshop(tmp_path_factory.mktemp("workshop"))
    yield shop
    shop.close()


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""
    return lambda *words: support.run_cli(capsys, *words)


@pytest.fixture(scope="session")
def s3():
    """The URI of a bucket on a real S3-speaking server on loopback."""
    with stand_ins.s3_server() as uri:
        yield uri


@pytest.fixture(scope="session")
def gcs():
    with stand_ins.gcs_server() as uri:
        yield uri


@pytest.fixture
def proxy(s3):
    """The same bucket as `s3`, behind a proxy that counts requests and can refuse them."""
    with stand_ins.Proxy(s3) as running:
        yield running


@pytest.fixture
def overfitting(monkeypatch):
    """Turns the held-out loss upside down, so that the first evaluation stays the best."""
    from raylm.models.gpt import GPT

    metrics = GPT.evaluation_metrics
    monkeypatch.setattr(GPT, "evaluation_metrics", lambda *arguments: {"loss": 10 - metrics(*arguments)["loss"]})
