"""Sends the log records that Ray writes in the driver to a file, so that the screen shows only raylm's messages."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import ray
import ray.data  # Importing it replaces the handlers of its logger, so that must happen before we replace them.

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
# These two loggers have console handlers of their own. All of Ray's other loggers pass their records up to them.
_LOGGER_NAMES = ("ray", "ray.data")


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """Write Ray's log records to `file`, and to nothing else, for the length of the block."""
    with ExitStack() as stack:
        handler = stack.enter_context(closing(logging.FileHandler(file, encoding="utf-8")))
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        for name in _LOGGER_NAMES:
            stack.enter_context(_only_handler(logging.getLogger(name), handler))
        yield


def log_where_worker_logs_are() -> None:
    """Note in the log where Ray keeps the output of its other processes."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "logs")
    logging.getLogger("ray").info("The workers' own logs are in %s on each node.", folder)


@contextmanager
def _only_handler(logger: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    earlier_handlers = logger.handlers
    did_propagate = logger.propagate
    logger.handlers = [handler]
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = earlier_handlers
        logger.propagate = did_propagate
