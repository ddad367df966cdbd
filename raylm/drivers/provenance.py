"""The record of how a model was made: its data, settings, package versions and earlier training."""

import importlib.metadata
import platform
import subprocess
from contextlib import suppress
from typing import Any

from raylm.artifacts import seen_prompts
from raylm.artifacts.model_folder import ModelFolder
from raylm.data.dataset import Dataset
from raylm.settings.config import Config

_RECORDED_PACKAGES = ("raylm", "torch", "ray", "tokenizers", "pyarrow", "numpy")


def collect_provenance(config: Config, dataset: Dataset, origin: ModelFolder | None) -> dict[str, Any]:
    """The part of provenance.json that is known before training starts."""
    prompts = seen_prompts.SeenPrompts.in_dataset(dataset)
    return {
        "data": {
            "identity": dataset.identity,
            "path": dataset.path,
            "reading": dataset.reading,
            "splits": dataset.splits,
            "tokenizer_revision": dataset.manifest["tokenizer"]["revision"],
        },
        **({"chat_template": dataset.manifest["chat_template"]} if dataset.chat_template else {}),
        **({seen_prompts.KEY: prompts.to_dict()} if prompts else {}),
        "settings": config.model_dump(mode="json", exclude={"run"}),
        "versions": _package_versions(),
        "git_commit": _git_commit(),
        "from_scratch": origin.provenance["from_scratch"] if origin else True,
        "earlier_phase": origin.provenance if origin else None,
    }


def _package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _git_commit() -> str | None:
    """The commit of the working directory, which holds the user's recipes and families."""
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None  # Git is not installed, or this is not a repository.
    return result.stdout.strip()
