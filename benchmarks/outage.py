"""Makes the S3 stand-in refuse every request for ten minutes in the middle of a run that has its data there too."""

import os
import subprocess
import sys
import time

from benchmarks.measure import Bench, pretrain
from benchmarks.stand_ins import Proxy, s3_server
from benchmarks.synthetic import write_dataset
from raylm.artifacts.run import Run
from raylm.storage import Place

OUTAGE_SECONDS = 600
SETTINGS = ["gpt-tiny", "train.steps=200", "train.checkpoint_every=20", "train.log_every=1", "cluster.threads=1"]


def run(bench: Bench) -> None:
    os.environ["RAYLM_NODE_CACHE"] = str(bench.folder / "node")
    with s3_server() as s3, Proxy(s3, latency=0.025) as proxy:
        write_dataset(Place.of(s3("data")), shard_count=50, shard_tokens=4096)
        settings = [*SETTINGS, f"data.path={proxy.store('data')}"]
        words = ["pretrain", *settings, "cluster.workers=1", f"run.dir={proxy.store('run')}"]
        with subprocess.Popen([sys.executable, "-m", "raylm", *words], stderr=subprocess.PIPE, text=True) as command:
            while not any(
                request[:2] == ("PUT", "/bucket/run/checkpoints/step-40/manifest.json") for request in proxy.requests
            ):
                if command.poll() is not None:
                    break
                time.sleep(0.05)
            proxy.fail_for(OUTAGE_SECONDS)
            _, messages = command.communicate()
        if command.returncode or "Restarting" in messages or "Resuming" in messages:
            sys.exit(f"The run did not simply wait:\n{messages}")

        pretrain(bench.folder / "unbroken", *settings, "cluster.workers=0")
        runs = (Run(Place.of(s3("run"))), Run(Place.of(bench.folder / "unbroken")))
        weights, expected_weights = ((it.place / "final/model.safetensors").read() for it in runs)
        losses, expected_losses = ([record["train/loss"] for record in it.metrics] for it in runs)
        if weights != expected_weights or losses != expected_losses:
            sys.exit("The weights or the losses differ from those of the unbroken run.")
        print(f"{proxy.refused} requests were refused in {OUTAGE_SECONDS} s. No step was lost or repeated.")
        print("The weights and losses equal those of the unbroken run.")
