"""Watches for EC2's notice that this spot instance will be taken away, and then tells Ray to drain this machine.

The supervisor sees the drain, saves a checkpoint and goes on without the node. raylm never starts this program itself.
A cluster file does, on each worker node:

    python -m raylm.cluster.spot --endpoint URL --address HEAD:PORT
"""

import argparse
import http.client
import json
import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from http import HTTPStatus
from urllib.parse import SplitResult, urlsplit

from raylm.cluster import internals
from raylm.cluster.preflight import local_interfaces
from raylm.errors import RaylmError, UserError

POLL_SECONDS = 2.0  # A notice comes two minutes ahead, and saving a checkpoint needs most of that time.
REQUEST_TIMEOUT_SECONDS = 2.0
TOKEN_PATH = "/latest/api/token"
NOTICE_PATH = "/latest/meta-data/spot/instance-action"
TOKEN_SECONDS = 60  # Each poll asks for a new token, so none expires while it is in use.

logger = logging.getLogger("raylm.spot")


def read_notice(endpoint: SplitResult) -> datetime | None:
    """Ask the instance metadata service (IMDSv2) when this instance will be taken away. None means that it stays."""
    status, token = _request(endpoint, "PUT", TOKEN_PATH, {"X-aws-ec2-metadata-token-ttl-seconds": str(TOKEN_SECONDS)})
    if status != HTTPStatus.OK:
        raise RaylmError(f"The request for a token got status {status}.")

    status, body = _request(endpoint, "GET", NOTICE_PATH, {"X-aws-ec2-metadata-token": token})
    if status == HTTPStatus.NOT_FOUND:
        return None
    if status != HTTPStatus.OK:
        raise RaylmError(f"The request for a notice got status {status}.")
    try:
        return datetime.fromisoformat(json.loads(body)["time"])
    except (ValueError, KeyError, TypeError):
        raise RaylmError(f"This is not a spot notice: {body[:200]!r}") from None


def _request(endpoint: SplitResult, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
    """Return a response's status and body. Unlike urllib, http.client uses no proxy and follows no redirect."""
    try:
        with closing(http.client.HTTPConnection(endpoint.netloc, timeout=REQUEST_TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RaylmError(f"The request to {endpoint.geturl()} failed: {error}") from None


def watch(endpoint: SplitResult, drain: Callable[[datetime], None]) -> None:
    """Poll until there is a notice and `drain` has accepted its deadline. Whatever fails is tried again."""
    last_failure = None
    while True:
        try:
            deadline = read_notice(endpoint)
            if deadline:
                drain(deadline)
                logger.info("This instance will be taken away at %s. Ray is draining it.", deadline)
                return
            last_failure = None
        except RaylmError as error:
            if str(error) != last_failure:  # A lasting failure is logged once.
                logger.warning("%s Trying again.", error)
            last_failure = str(error)
        time.sleep(POLL_SECONDS)


def own_node_ids(head_address: str) -> list[str]:
    """Return the ids of the cluster's worker nodes that run on this machine."""
    workers = internals.worker_node_addresses(head_address)
    own_addresses = local_interfaces()
    node_ids = [node_id for node_id, address in workers.items() if address in own_addresses]
    if not node_ids:
        raise UserError(f"This machine has no worker node of the cluster at {head_address}. Start Ray first.")
    return node_ids


def _http_url(text: str) -> SplitResult:
    url = urlsplit(text)
    if url.scheme != "http" or not url.hostname or url.path.strip("/") or url.port == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form http://HOST or http://HOST:PORT.")
    return url


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m raylm.cluster.spot", description=__doc__.splitlines()[0])
    parser.add_argument("--endpoint", required=True, type=_http_url, help="the URL of the instance metadata service")
    parser.add_argument("--address", required=True, help="the address of Ray's head, as HOST:PORT")
    arguments = parser.parse_args(words)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    # Looking the nodes up now shows a wrong address or token long before there is a notice.
    try:
        node_ids = own_node_ids(arguments.address)
    except RaylmError as error:
        logger.error("%s", error)
        sys.exit(error.exit_status)

    logger.info("Watching for a spot notice for the Ray node %s.", ", ".join(node_ids))
    watch(arguments.endpoint, partial(internals.drain_for_preemption, arguments.address, node_ids))


if __name__ == "__main__":
    main()
