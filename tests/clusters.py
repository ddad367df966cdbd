"""Real Ray clusters on loopback, and raylm as a process of its own. Only processes started here are ever ended."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil

from tests.support import ROOT, free_port, wait_until

# Most of a Ray test's time goes into starting Python processes, each of which imports Ray, and into waiting for polls.
FAST_RAY = {
    # Ray Train cannot use the idle workers that Ray starts in advance, because it sets environment variables.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The test that preempts a node switches it on again.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    # A killed node refuses these checks at once. A busy one still has the usual timeout in which to answer.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "200",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}

# The tests' gpt with gates. It waits at a step for as long as a file `hold-STEP` exists, and shows that it is waiting
# with a file `held-STEP-PID`, which names gloo's interface. It raises an error at a step that has a file `bug-STEP`.
GATED_FAMILY = """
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
            (self.gates / f"held-{step}-{os.getpid()}").write_text(os.environ["GLOO_SOCKET_IFNAME"])
            time.sleep(0.05)
        return False
"""

# Starts a further node in the way that Ray's own tests do. `ray start` cannot join a head on loopback.
NODE_SCRIPT = """
import json, sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
options = {**json.loads(sys.argv[2]), "object_store_memory": 10**8, "include_log_monitor": False}
node = Node(RayParams(gcs_address=sys.argv[1], **options, **ports), head=False)
print("Ray runtime started as", node.node_id)
time.sleep(3600)
"""


class Gates:
    """Holds a run at the given steps, so that a test can disturb it at a known moment."""

    def __init__(self, *steps):
        self.folder = Path(tempfile.mkdtemp(dir=".")).absolute()
        (self.folder / "gated.py").write_text(GATED_FAMILY)
        for step in steps:
            (self.folder / f"hold-{step}").touch()

    @property
    def settings(self):
        return {"model.family": f"{self.folder}/gated.py:Gated", "model.gates": str(self.folder)}

    def reached(self, step, workers, command):
        """Wait until that many workers are held at the step, and return their processes."""

        def held_processes():
            assert command.process.poll() is None, command.output
            files = list(self.folder.glob(f"held-{step}-*"))
            if len(files) < workers:
                return None
            return [psutil.Process(int(file.name.split("-")[2])) for file in files]

        return wait_until(held_processes)

    def gloo_interfaces(self, step):
        """Return the value of GLOO_SOCKET_IFNAME in each worker that was held at the step."""
        return [file.read_text() for file in self.folder.glob(f"held-{step}-*")]

    def open(self, step):
        (self.folder / f"hold-{step}").unlink()

    def add_bug(self, step):
        (self.folder / f"bug-{step}").touch()

    def remove_bug(self, step):
        (self.folder / f"bug-{step}").unlink()


class Command:
    """A process whose descendants are known by a mark in their environment, even after their parent's death."""

    def __init__(self, *words, cwd=None, fast_ray=True, **variables):
        self.mark = uuid.uuid4().hex
        self.log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115

        environment = dict(os.environ)
        if fast_ray:
            environment.update(FAST_RAY)
        # Without SPT_NOENV, a Ray process overwrites its visible environment, and the mark, when it sets its title.
        environment.update(variables, TEST_MARK=self.mark, SPT_NOENV="1")
        self.process = subprocess.Popen(
            [str(word) for word in words],
            cwd=cwd,
            env=environment,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def says(self, text):
        """Wait until the text appears in the output."""
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def processes(self):
        """Return the command's own process and all its descendants that are alive."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.status() != "zombie" and process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def ends_with(self, status):
        """Check that the command ends with this status and leaves no process behind. Return its output."""
        assert self.process.wait(400) == status, self.output
        with suppress(AssertionError):  # The next assertion names the processes.
            wait_until(lambda: not self.processes(), 60)
        assert not [process.cmdline() for process in self.processes()]
        return self.output

    def kill(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        self.process.wait()


def raylm_command(*words, **options):
    return Command(sys.executable, "-m", "raylm", *words, **options)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class MetadataService(HTTPServer):
    """A stand-in on loopback for EC2's instance metadata service. Like IMDSv2, it answers only those with a token."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MetadataHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = [(404, "")]  # A status and a body for each request for the notice. The last one is repeated.

    def give_notice(self, seconds):
        deadline = datetime.now(UTC) + timedelta(seconds=seconds)
        self.answers = [(200, json.dumps({"action": "terminate", "time": f"{deadline:%Y-%m-%dT%H:%M:%SZ}"}))]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _MetadataHandler(BaseHTTPRequestHandler):
    def do_PUT(self):
        is_valid = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self._answer(*((200, "a-token") if is_valid else (400, "")))

    def do_GET(self):
        answers = self.server.answers
        if self.headers["X-aws-ec2-metadata-token"] != "a-token":
            self._answer(401, "")
        elif self.path != "/latest/meta-data/spot/instance-action":
            self._answer(404, "")
        else:
            self._answer(*(answers.pop(0) if len(answers) > 1 else answers[0]))

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


class LocalCluster:
    """A head node with token authentication, started in a folder that stands in for the user's checkout."""

    def __init__(self, cpus, *options, port=None, **environment):
        self.checkout = Path(tempfile.mkdtemp(prefix="raylm-"))  # Ray's socket paths must be short.
        shutil.copytree(ROOT / "pipelines", self.checkout / "pipelines")
        port = port or free_port()
        self.address = f"127.0.0.1:{port}"
        self.dashboard_port = free_port()
        self.nodes = []

        if not (Path.home() / ".ray/auth_token").exists():
            subprocess.run(["ray", "get-auth-token", "--generate"], check=True, capture_output=True)

        head_options = [
            f"--num-cpus={cpus}",
            "--object-store-memory=200000000",
            f"--temp-dir={self.checkout}/ray",
            "--include-log-monitor=false",  # It only forwards the workers' output to drivers, which raylm declines.
            # No port is left at its default, so that several clusters can run side by side.
            f"--port={port}",
            f"--dashboard-port={self.dashboard_port}",
            f"--dashboard-agent-listen-port={free_port()}",
            f"--ray-client-server-port={free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        self._start_node("ray", "start", "--head", "--block", *head_options, *options, **environment)

    def _start_node(self, *words, **environment):
        node = Command(*words, cwd=self.checkout, PYTHONUNBUFFERED="1", **environment)
        self.nodes.append(node)
        try:
            node.says("Ray runtime started")
        except BaseException:
            self.__exit__()
            raise
        return node

    def add_node(self, cpus=1, gpus=0, labels=None, **environment):
        """Start a worker node. Ray takes its word for the GPUs."""
        options = json.dumps({"num_cpus": cpus, "num_gpus": gpus, "labels": labels})
        words = [sys.executable, "-c", NODE_SCRIPT, self.address, options]
        return self._start_node(*words, RAY_AUTH_MODE="token", **environment)

    def submit(self, *words, working_dir=None):
        """Start `ray job submit`, which uploads `working_dir` if one is given."""
        upload = ["--working-dir", "."] if working_dir else []
        address = f"http://127.0.0.1:{self.dashboard_port}"
        wait_until(lambda: is_listening(self.dashboard_port), 60)
        return Command("ray", "job", "submit", *upload, "--", *words, cwd=working_dir, RAY_API_SERVER_ADDRESS=address)

    def watch_for_spot_notice(self, service):
        """Start the spot watcher, as cluster.yaml does on a worker node."""
        options = [f"--endpoint={service.url}", f"--address={self.address}"]
        return Command(sys.executable, "-m", "raylm.cluster.spot", *options, RAY_AUTH_MODE="token")

    def is_idle(self):
        """Return whether all the actors of earlier runs have ended."""
        actor_titles = ("ray::RayTrainWorker", "ray::TrainController", "ray::Mailbox")
        try:
            titles = ["".join(process.cmdline()) for node in self.nodes for process in node.processes()]
        except psutil.Error:  # A process has just ended, so others may be about to.
            return False
        return not any(title.startswith(actor_titles) for title in titles)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.checkout, ignore_errors=True)
