"""Measures reading a corpus and streaming shards from an S3 stand-in that adds 25 ms to each request."""

import gzip
import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Bench, alternate, pretrain, run_python, run_raylm, show, show_ratio
from benchmarks.stand_ins import Proxy, s3_server
from benchmarks.synthetic import write_dataset
from raylm.data.dataset import Dataset
from raylm.data.loader import BatchLoader
from raylm.settings import recipe
from raylm.settings.config import DEFAULT_SHUFFLE_SHARDS
from raylm.storage import Place

LATENCY_SECONDS = 0.025
GZIP_BYTES = 64_000_000
# These shards are far smaller than real ones, so that a short run goes through many, and latency counts for more.
SHARD_TOKENS = 8192
SHARD_COUNT = 200
TRAINING = [
    "gpt-tiny",
    "train.steps=200",
    "train.eval_every=0",
    "train.sample_every=0",
    "cluster.workers=0",
    "cluster.threads=1",
]

# This prepares a corpus in the process that reports its own peak, so the figure includes Python and the libraries.
_PACK = """
import sys, raylm
raylm.prepare("gpt-tiny", "data.tokenizer=byte", "cluster.workers=0", f"data.path={sys.argv[1]}")
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""


def run(bench: Bench) -> None:
    with s3_server() as s3, Proxy(s3, LATENCY_SECONDS) as proxy:
        corpus = _write_gzip(bench.folder / "corpus.jsonl.gz")
        _count_requests(corpus, proxy)
        _measure_packing(corpus)
        for name, count in (("small", SHARD_COUNT // 10), ("large", SHARD_COUNT)):
            write_dataset(Place.of(s3(name)), count, SHARD_TOKENS)
        small, large = (_bytes_before_first_step(bench, proxy, name) for name in ("small", "large"))
        print(f"Bytes of shards fetched before the first step, at ten times the data set: {large / small:.2f} times")
        _compare_speed(bench, proxy)


def _write_gzip(file: Path) -> Path:
    generator = np.random.default_rng(0)
    with gzip.open(file, "wt", compresslevel=1) as lines:
        while file.stat().st_size < GZIP_BYTES:
            text = generator.integers(ord("a"), ord("z"), 5000, dtype=np.uint8).tobytes().decode()
            lines.write(json.dumps({"text": text}) + "\n")
    return file


def _count_requests(corpus: Path, proxy: Proxy) -> None:
    Place.of(corpus).copy_to(Place.of(proxy.behind(corpus.name)))
    run_raylm("prepare", "data.tokenizer=byte", "cluster.workers=0", f"data.path={proxy.store(corpus.name)}")
    downloads = [request for request in proxy.requests if request.path.endswith(corpus.name)]
    print(f"Requests of `raylm prepare` on 64 MB of gzip: {len(downloads)} for the file, {len(proxy.requests)} in all")


def _measure_packing(corpus: Path) -> None:
    """A compressed file is one task however large it is, and gzip files may be joined end to end."""
    for copies in (1, 8):
        joined = corpus.with_name(f"{copies}-{corpus.name}")
        joined.write_bytes(corpus.read_bytes() * copies)
        peak_bytes = int(run_python("-c", _PACK, joined).output)
        print(f"Peak memory of packing {joined.stat().st_size / 1e6:.0f} MB of gzip: {peak_bytes / 1e9:.2f} GB")


def _bytes_before_first_step(bench: Bench, proxy: Proxy, name: str) -> int:
    os.environ["RAYLM_NODE_CACHE"] = str(bench.folder / f"node-{name}")
    dataset = Dataset.at(Place.of(proxy.store(name)))
    assert dataset is not None
    proxy.requests.clear()
    loader = BatchLoader(dataset, recipe.load("gpt-tiny"), DEFAULT_SHUFFLE_SHARDS)
    loader.fetch(step=0)
    loader.batch(step=0)
    return sum(request.response_bytes for request in proxy.requests)


def _compare_speed(bench: Bench, proxy: Proxy) -> None:
    local = write_dataset(Place.of(bench.folder / "local"), SHARD_COUNT, SHARD_TOKENS)
    node_cache = bench.folder / "node"
    os.environ["RAYLM_NODE_CACHE"] = str(node_cache)
    os.environ["RAYLM_NODE_CACHE_GB"] = str(
        sum(file.stat().st_size for file in Path(local.path).rglob("*.arrow")) / 1e10
    )

    def tokens_per_second(name: str, path: str, round_number: int) -> float:
        shutil.rmtree(node_cache, ignore_errors=True)
        _, report = pretrain(bench.folder / f"{name}-{round_number}", *TRAINING, f"data.path={path}")
        return report["tokens_per_s"]

    paths = {"disk": local.path, "store": proxy.store("large")}
    speeds = alternate({name: partial(tokens_per_second, name, path) for name, path in paths.items()}, bench.repeats)
    show("Tokens/s from the local disk", speeds["disk"], ",.0f")
    show_ratio("From the store, with a node cache of a tenth of the data set", speeds["store"], speeds["disk"])
