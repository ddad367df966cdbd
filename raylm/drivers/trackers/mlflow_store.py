"""Where MLflow's records go. This does not import MLflow, since the driver of a sweep only passes the answer on."""

import os
import re

from raylm.storage import Place, storage_root

SQLITE_PREFIX = "sqlite:///"
URI_VARIABLE = "MLFLOW_TRACKING_URI"
_EXPERIMENT_VARIABLES = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID")


def tracking_uri() -> str:
    """Return the store that the user has named, or else a database beside `runs/`. A path in it is absolute."""
    uri = os.environ.get(URI_VARIABLE)
    if not uri:
        root = storage_root()
        folder = root if root.is_local else Place.of(".")
        return f"{SQLITE_PREFIX}{folder / 'mlflow.db'}"
    if uri.startswith(SQLITE_PREFIX):
        return SQLITE_PREFIX + os.path.abspath(uri.removeprefix(SQLITE_PREFIX))
    is_path = ":" not in uri and uri != "databricks"
    return os.path.abspath(uri) if is_path else uri


def environment_for_trials() -> dict[str, str]:
    """Return the variables with which a process in another working directory logs to the same place as this one."""
    variables = {name: os.environ[name] for name in _EXPERIMENT_VARIABLES if name in os.environ}
    uri = tracking_uri()
    # Ray Tune writes these variables into the sweep's folder, so a URI with a password has to be inherited instead.
    if not re.match(r"[^/]*//[^/]*@", uri):
        variables[URI_VARIABLE] = uri
    return variables
