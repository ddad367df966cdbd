"""A script that ends the agents of one private cluster once its driver has died: `python reaper.py SESSION_NAME`.

The driver holds the other end of this script's standard input, so the input ends when the driver does, even by SIGKILL.
`internals.reaping_agents_if_killed` starts the script and says why it is needed.
"""

import re
import sys
from contextlib import suppress

import psutil

# A raylet's dashboard agent and runtime-environment agent: their process titles, and their scripts before they set one.
_AGENT_COMMAND = re.compile(r"^ray::(Dashboard|RuntimeEnv)Agent\b|/ray/\S*(/agent|/agent/main)\.py\b")


def is_agent_of(session_name: str, process: psutil.Process) -> bool:
    """Return whether the process is an agent of this Ray session, and not one of another cluster on the machine."""
    command = " ".join(process.cmdline())
    if not _AGENT_COMMAND.search(command):
        return False
    # An agent's arguments name the session's folder until its title replaces them. By then its log is open there.
    return session_name in command or any(session_name in file.path for file in process.open_files())


def main(session_name: str) -> None:
    sys.stdin.read()
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # The process may have ended, or may belong to another user.
            if is_agent_of(session_name, process):
                process.kill()


if __name__ == "__main__":
    main(sys.argv[1])
