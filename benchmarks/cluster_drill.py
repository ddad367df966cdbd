"""A fault drill on a cluster: a head and two worker nodes that share nothing but an S3 stand-in. This needs root.

Three runs meet 100 seeded faults in all. A run has no end of its own, so that it outlasts its faults, and is stopped
after the last. The drill fails if a run is lost, or if its weights and losses are not those of an unbroken run of as
many steps.
"""

import itertools
import os
import random
import secrets
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import raylm
from benchmarks import namespaces
from benchmarks.drill import train_workers
from benchmarks.measure import Bench, pretrain, show
from benchmarks.namespaces import Machine
from benchmarks.stand_ins import Proxy, s3_server
from benchmarks.synthetic import write_dataset
from raylm.artifacts.run import Run
from raylm.errors import Stopped
from raylm.storage import Place
from raylm.training.weights import read_weights

SETTINGS = [
    "train.batch_size=4",
    "train.micro_batch_size=2",
    "train.precision=fp64",  # So that rounding stays far below anything that a fault could cause.
    "train.log_every=1",
    "train.eval_every=100",
    "train.eval_rows=4",
    "train.sample_every=0",
    "train.checkpoint_every=2s",
    "data.seq_len=32",
    "optim.lr=0.0005",
    "optim.schedule=constant",
    "optim.warmup=0",
    "cluster.threads=1",
]
RUNS = {
    "gpt under DDP, elastic": ["gpt-tiny", "model.width=32", "cluster.workers=[1,2]"],
    "moe under FSDP": ["moe-tiny", "model.width=32", "model.layers=2", "train.parallel=fsdp", "cluster.workers=2"],
    "denoiser under DDP": ["denoiser-tiny", "model.width=32", "cluster.workers=2"],
}
FAULTS = {"killed worker": 7, "killed node": 5, "drain": 5, "second driver": 8, "full cache": 25, "503s": 50}
TOLERANCE = 1e-6
MAX_OUTAGE_SECONDS = 9.0  # Longer than the client's own retries.
DEADLINE_SECONDS = 300
RAY_PORT = 6379

RAY_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_worker_niceness": "0",
    # Three nodes share this computer's cores, so they start no process that they do not need.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # A lost node is noticed after some ten seconds instead of a minute.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAYLM_NODE_CACHE_GB": "0.0002",
}
_DRAIN = """
import sys
from datetime import UTC, datetime, timedelta
from raylm.cluster import internals, spot
internals.drain_for_preemption(sys.argv[1], spot.own_node_ids(sys.argv[1]), datetime.now(UTC) + timedelta(minutes=2))
"""


def run(bench: Bench) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    environment["PYTHONPATH"] = str(Path(__file__).parent.parent)
    command = ["unshare", "--net", sys.executable, "-m", "benchmarks.cluster_drill", str(bench.folder)]
    if subprocess.run(command, env=environment).returncode:
        sys.exit("The drill failed.")


def main(folder: Path) -> None:
    os.environ.update(RAY_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    namespaces.make_bridge()
    generator = random.Random(0)
    faults = list(Counter(FAULTS).elements())
    generator.shuffle(faults)

    with s3_server() as s3, Proxy(s3, latency=0.025, host=namespaces.BRIDGE_ADDRESS) as proxy, ExitStack() as stack:
        for place in (Place.of(s3("data")), Place.of(folder / "data")):
            write_dataset(place, shard_count=200, shard_tokens=2048)
        drill = Drill(folder, proxy, generator, stack)
        for index, (name, settings) in enumerate(RUNS.items()):
            own_faults = faults[index :: len(RUNS)]
            stopped = drill.run_with_faults(f"run-{index}", [*settings, *SETTINGS], own_faults)
            steps, difference = _compare_with_unbroken(stopped, [*settings, *SETTINGS], folder)
            print(f"{name}: {len(own_faults)} faults in {steps:,} steps; weights and losses within {difference:.0e}")
        for fault, seconds in drill.seconds.items():
            show(f"{fault}, {len(seconds)} times: seconds until a new checkpoint", seconds)


def _compare_with_unbroken(run: Run, settings: list[str], folder: Path) -> tuple[int, float]:
    newest = run.checkpoints.all()[-1]
    unbroken = Run(Place.of(folder / f"unbroken-{run.place.name}"))
    length = [f"train.steps={newest.step}", "train.checkpoint_every=1h"]
    pretrain(Path(unbroken.path), *settings, *length, f"data.path={folder / 'data'}", "cluster.workers=0")

    weights, expected = read_weights(newest.place), read_weights(Place.of(unbroken.final))
    differences = [float((weights[name] - expected[name]).abs().max()) for name in expected]
    for record, expected_record in zip(run.metrics, unbroken.metrics, strict=True):
        differences.append(abs(record.get("train/loss", 0) - expected_record.get("train/loss", 0)))
    if not max(differences) <= TOLERANCE:
        sys.exit(f"{run.path} differs from the unbroken run by {max(differences):.1e}.")
    return newest.step, max(differences)


class Drill:
    def __init__(self, folder: Path, proxy: Proxy, generator: random.Random, stack: ExitStack) -> None:
        self.folder = folder
        self.proxy = proxy
        self.generator = generator
        self.stack = stack
        self.numbers = itertools.count(2)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        (folder / "d").mkdir()  # The name is short, because the paths of Ray's sockets have a limit.

        self.head = self._machine()
        self.ray_address = f"{self.head.address}:{RAY_PORT}"
        self._start_ray(self.head, "--head", f"--port={RAY_PORT}", "--num-cpus=0", "--include-dashboard=false")
        self.nodes = [self._add_node(), self._add_node()]

    def _machine(self) -> Machine:
        machine = Machine(next(self.numbers), self.folder / "d")
        self.stack.callback(machine.power_off)
        return machine

    def _start_ray(self, machine: Machine, *options: str) -> None:
        ray = Path(sys.executable).with_name("ray")
        common = f"--node-ip-address={machine.address} --object-store-memory=100000000 --include-log-monitor=false"
        machine.run(f"{ray} start {common} {' '.join(options)}")

    def _add_node(self) -> Machine:
        node = self._machine()
        self._start_ray(node, f"--address={self.ray_address}", "--num-cpus=1")
        return node

    def run_with_faults(self, name: str, settings: list[str], faults: list[str]) -> Run:
        places = [f"data.path={self.proxy.store('data')}", f"run.dir={self.proxy.store(name)}"]
        self.command = [sys.executable, "-m", "raylm", "pretrain", *settings, *places, "train.steps=1e6"]
        self.log = self.folder / f"{name}.log"
        with self.log.open("wb") as log:
            self.driver = self.head.start(*self.command, f"cluster.address={self.ray_address}", log=log)
        self._wait_for_two_workers(starts_before=0)

        actions = {
            "killed worker": self._kill_worker,
            "killed node": self._kill_node,
            "drain": self._drain,
            "second driver": self._start_second_driver,
            "full cache": self._fill_cache,
            "503s": self._refuse_requests,
        }
        for fault in faults:
            time.sleep(self.generator.random())
            start = time.monotonic()
            actions[fault]()
            self.seconds[fault].append(time.monotonic() - start)
            print(f"  {fault}: {self.seconds[fault][-1]:.0f} s", file=sys.stderr, flush=True)

        run = Run(Place.of(self.proxy.behind(name)))
        raylm.stop(run)
        if self.driver.wait(DEADLINE_SECONDS) != Stopped.exit_status:
            sys.exit(f"The run did not stop in order:\n{self.log.read_text()}")
        return run

    def _kill_worker(self) -> None:
        starts = self._starts()
        (worker,) = train_workers(self.generator.choice(self.nodes).processes())
        worker.kill()
        self._wait_for_two_workers(starts)

    def _kill_node(self) -> None:
        starts = self._starts()
        self.nodes.pop(self.generator.randrange(2)).power_off()
        self.nodes.append(self._add_node())
        self._wait_for_two_workers(starts)

    def _drain(self) -> None:
        starts = self._starts()
        node = self.nodes.pop(self.generator.randrange(2))
        node.start(sys.executable, "-c", _DRAIN, self.ray_address)
        self._wait_until(lambda: not train_workers(node.processes()))
        node.power_off()
        self.nodes.append(self._add_node())
        self._wait_for_two_workers(starts)

    def _start_second_driver(self) -> None:
        with (self.folder / "second.log").open("w+") as log:
            second = self.generator.choice(self.nodes).start(*self.command, "cluster.workers=0", log=log)
            status = second.wait(DEADLINE_SECONDS)
            log.seek(0)
            output = log.read()
        if status != 2 or "Another process is working" not in output:
            sys.exit(f"The second driver was not refused:\n{output}")
        self._wait_for_checkpoint()

    def _fill_cache(self) -> None:
        """Something else takes all the room on the cache's disk, until the run has tried to store a shard there."""
        node = self.generator.choice(self.nodes)
        node.run(f"rm -f {node.cache}/shards/*.arrow; cat /dev/zero > {node.cache}/ballast; true")
        self._wait_for_request("GET", ".arrow")
        self._wait_for_checkpoint()
        node.run(f"rm {node.cache}/ballast")

    def _refuse_requests(self) -> None:
        """Most outages are short, and a few outlast the client's own retries."""
        seconds = MAX_OUTAGE_SECONDS * self.generator.random() ** 3
        refused = self.proxy.refused
        self.proxy.refusal = lambda method, path: 503
        self._wait_until(lambda: self.proxy.refused > refused)
        self.proxy.fail_for(seconds)
        self._wait_for_checkpoint()

    def _start_lines(self) -> list[str]:
        return [line for line in self.log.read_text().splitlines() if line.startswith(("Training from", "Resuming at"))]

    def _starts(self) -> int:
        return len(self._start_lines())

    def _wait_for_two_workers(self, starts_before: int) -> None:
        self._wait_until(lambda: any("on 2 workers" in line for line in self._start_lines()[starts_before:]))
        self._wait_for_checkpoint()

    def _wait_for_checkpoint(self) -> None:
        self._wait_for_request("PUT", "/manifest.json")

    def _wait_for_request(self, method: str, ending: str) -> None:
        requests = self.proxy.requests
        requests.clear()
        self._wait_until(lambda: any(it.method == method and it.path.endswith(ending) for it in requests))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The run was lost, or is stuck:\n{self.log.read_text()}")
            time.sleep(0.1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
