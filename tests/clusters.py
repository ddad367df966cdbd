"""Real Ray processes on loopback, and raylm as a process of its own. Only what is started here is ever ended."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import ROOT, free_port, wait_until

# The tests' gpt, which waits at a step for as long as a file `hold-STEP` exists, and says so by `held-STEP-PID`.
GATED = """
import os, pathlib, time
from raylm.models.gpt import GPT
from raylm.models.settings import GPTSettings

class Gated(GPT):
    def __init__(self, settings, vocabulary, seq_len):
        values = dict(settings.model_extra)
        self.gates = pathlib.Path(values.pop("gates"))
        super().__init__(GPTSettings(**values), vocabulary, seq_len)

    def begin_step(self, step):
        if (self.gates / f"bug-{step}").exists():
            raise ZeroDivisionError("a bug in the family")
        while (self.gates / f"hold-{step}").exists():
            (self.gates / f"held-{step}-{os.getpid()}").touch()
            time.sleep(0.05)
        return False
"""

# A further node of one CPU, started as Ray's own test clusters do: `ray start` joins no head that is on loopback.
NODE = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
node = Node(RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory=10**8, **ports), head=False)
print("Ray runtime started as", node.node_id)
time.sleep(3600)
"""


class Gates:
    def __init__(self, *steps):
        self.folder = Path(tempfile.mkdtemp(dir=".")).absolute()
        (self.folder / "gated.py").write_text(GATED)
        for step in steps:
            (self.folder / f"hold-{step}").touch()

    @property
    def settings(self):
        return {"model.family": f"{self.folder}/gated.py:Gated", "model.gates": str(self.folder)}

    def reached(self, step, workers, command):
        """The processes that wait at the step."""

        def held():
            assert command.process.poll() is None, command.output
            files = list(self.folder.glob(f"held-{step}-*"))
            return len(files) >= workers and [psutil.Process(int(it.name.split("-")[2])) for it in files]

        return wait_until(held)

    def open(self, step):
        (self.folder / f"hold-{step}").unlink()


class Command:
    """A process whose descendants are known by a mark in their environment, even after their parent's death."""

    def __init__(self, *words, cwd=None, **environment):
        self.mark = uuid.uuid4().hex
        self.log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | environment | {"TEST_MARK": self.mark, "SPT_NOENV": "1"}
        self.process = subprocess.Popen(
            list(map(str, words)), cwd=cwd, env=environment, stdout=self.log, stderr=self.log, start_new_session=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def says(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.status() != "zombie" and process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def ends_with(self, status):
        """And leaves no process behind."""
        assert self.process.wait(400) == status, self.output
        with suppress(AssertionError):
            wait_until(lambda: not self.family(), 60)
        assert not [process.cmdline() for process in self.family()]
        return self.output

    def kill(self):
        while family := self.family():
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
        self.process.wait()


def raylm_command(*words, **environment):
    return Command(sys.executable, "-m", "raylm", *words, **environment)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class LocalCluster:
    """A head that was started in a stand-in for the checkout, with token authentication on."""

    def __init__(self, cpus, *options, port=None, **environment):
        self.checkout = Path(tempfile.mkdtemp(prefix="raylm-"))  # Short, since Ray's socket paths must be.
        shutil.copytree(ROOT / "pipelines", self.checkout / "pipelines")
        self.address, self.dashboard = f"127.0.0.1:{port or free_port()}", free_port()
        self.nodes = []
        if not (Path.home() / ".ray/auth_token").exists():
            subprocess.run(["ray", "get-auth-token", "--generate"], check=True, capture_output=True)
        ports = {"port": self.address.split(":")[1], "dashboard-port": self.dashboard, "min-worker-port": 0}
        ports |= {
            "max-worker-port": 0,
            "ray-client-server-port": free_port(),
            "dashboard-agent-listen-port": free_port(),
        }
        options = [*options, *(f"--{name}={port}" for name, port in ports.items()), f"--temp-dir={self.checkout}/ray"]
        words = ["ray", "start", "--head", "--block", f"--num-cpus={cpus}", "--object-store-memory=200000000", *options]
        self._start(*words, RAY_health_check_period_ms="1000", **environment)

    def _start(self, *words, **environment):
        self.nodes.append(Command(*words, cwd=self.checkout, PYTHONUNBUFFERED="1", **environment))
        try:
            self.nodes[-1].says("Ray runtime started")
        except BaseException:
            self.__exit__()
            raise
        return self.nodes[-1]

    def add_node(self):
        return self._start(sys.executable, "-c", NODE, self.address, RAY_AUTH_MODE="token")

    def submit(self, *words, working_dir=None):
        upload = ["--working-dir", "."] if working_dir else []
        address = f"http://127.0.0.1:{self.dashboard}"
        wait_until(lambda: is_listening(self.dashboard), 60)
        return Command("ray", "job", "submit", *upload, "--", *words, cwd=working_dir, RAY_API_SERVER_ADDRESS=address)

    def drain(self, node):
        node_id = node.output.partition("started as")[2].split()[0]
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot", "--deadline-remaining-seconds=300"]
        subprocess.run(["ray", "drain-node", f"--address={self.address}", f"--node-id={node_id}", *reason], check=True)

    def busy_workers(self):
        names = ("ray::RayTrainWorker", "ray::TrainController", "ray::Mailbox")
        with suppress(psutil.Error):
            return [it for node in self.nodes for it in node.family() if "".join(it.cmdline()).startswith(names)]
        return True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.checkout, ignore_errors=True)
