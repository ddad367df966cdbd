"""Machines made of Linux namespaces: each has its own address, host name, processes and disks. This needs root.

They are joined by a bridge that has no route to anywhere else, so nothing that runs on them can leave this computer.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

import psutil

BRIDGE = "bridge0"
BRIDGE_ADDRESS = "10.77.0.1"
CACHE_DISK_BYTES = 1 << 20


def make_bridge() -> None:
    """Call this in a new network namespace."""
    _shell(
        "ip link set lo up",
        f"ip link add {BRIDGE} type bridge",
        f"ip address add {BRIDGE_ADDRESS}/24 dev {BRIDGE}",
        f"ip link set {BRIDGE} up",
    )


def _shell(*commands: str) -> None:
    subprocess.run(" && ".join(commands), shell=True, check=True)


class Machine:
    """Every machine sees a disk of its own at `disk`, and a very small one at `disk/cache`."""

    def __init__(self, number: int, disk: Path) -> None:
        self.address = f"10.77.0.{number}"
        self.disk = disk
        self.cache = disk / "cache"
        isolation = ["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        # The first process adopts all orphans. Ignoring SIGCHLD makes the kernel clear them away when they end.
        first_process = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); signal.pause()"
        self._unshare = subprocess.Popen(
            ["unshare", *isolation, sys.executable, "-c", first_process], stderr=subprocess.DEVNULL
        )
        while not any("python" in child.name() for child in psutil.Process(self._unshare.pid).children()):
            time.sleep(0.01)
        (self._init,) = psutil.Process(self._unshare.pid).children()
        self._started: list[subprocess.Popen[bytes]] = []

        _shell(
            f"ip link add node{number} type veth peer name eth0 netns {self._init.pid}",
            f"ip link set node{number} master {BRIDGE} up",
        )
        self.run(
            f"hostname node{number} && ip link set lo up && ip address add {self.address}/24 dev eth0 && "
            f"ip link set eth0 up && mount -t tmpfs none {disk} && mkdir {self.cache} && "
            f"mount -t tmpfs -o size={CACHE_DISK_BYTES} none {self.cache} && "
            f"echo '{{}}' > {disk}/ray_bootstrap_config.yaml"  # With this file, Ray probes no metadata address.
        )

    def start(self, *words: str, log: IO[Any] | int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
        own_folders = {"HOME": str(self.disk), "TMPDIR": str(self.disk), "RAYLM_NODE_CACHE": str(self.cache)}
        enter = ["nsenter", "--target", str(self._init.pid), "--net", "--mount", "--uts", "--pid"]
        process = subprocess.Popen([*enter, *words], env=os.environ | own_folders, stdout=log, stderr=log)
        self._started.append(process)
        return process

    def run(self, script: str) -> None:
        if self.start("sh", "-c", script).wait():
            raise RuntimeError(f"This failed on {self.address}: {script}")

    def processes(self) -> list[psutil.Process]:
        roots = [self._init, *(psutil.Process(it.pid) for it in self._started if it.poll() is None)]
        return [process for root in roots for process in root.children(recursive=True)]

    def power_off(self) -> None:
        """End all of the machine's processes at once, and lose its disks."""
        if self._unshare.poll() is None:
            self._init.kill()
            self._unshare.wait()
