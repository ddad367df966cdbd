"""From settings to a job: what it starts from, its data, its identity and its folder."""

import hashlib
import importlib.metadata
import importlib.util
import platform
import subprocess
import sys
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raylm.artifacts.checkpoints import Checkpoint
from raylm.artifacts.job import Job
from raylm.artifacts.model_folder import ModelFolder
from raylm.artifacts.run import DATA_KEY, Run, differences
from raylm.data import loader
from raylm.data.build import prepare
from raylm.data.dataset import Dataset
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.results import finding
from raylm.settings.config import LENGTHS, Config
from raylm.settings.families import OwnSettings
from raylm.storage import Place, digest, storage_root
from raylm.terminal import warn
from raylm.vocabulary import Vocabulary

_PACKAGES = ("raylm", "torch", "ray", "tokenizers", "pyarrow", "numpy")
_A_BRANCH_MAY_CHANGE = (*(f"train.{key}" for key in (*LENGTHS, "init_from", "resume_from", "eval_rows")), "optim.")


@dataclass(frozen=True)
class JobBuilder:
    """What is known of a job before its data is."""

    config: Config
    origin: ModelFolder | None
    source: str | None  # Of the user's own family.

    @classmethod
    def of(cls, config: Config) -> "JobBuilder":
        if config.optim.name == "adamw8bit" and not importlib.util.find_spec("bitsandbytes"):
            raise UserError("optim.name=adamw8bit needs bitsandbytes. Install it, or raylm's extra `8bit`.")
        origin = None
        if config.train.init_from:
            origin = finding.find_model(config.train.init_from, "train.init_from")
        elif config.train.resume_from:
            origin = finding.find_checkpoint(config.train.resume_from, warn)
        if origin:
            config = _continuing(config, origin)
        is_own = isinstance(config.model, OwnSettings)
        return cls(config, origin, _own_source(config.model.family) if is_own else None)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Weights only mean anything with the tokenizer that they were trained on."""
        return self.origin.tokenizer() if self.origin and self.config.train.init_from else None

    def blueprint(self, vocabulary: Vocabulary) -> Blueprint:
        return Blueprint(self.config.model, vocabulary, self.config.data.seq_len, self.source)

    def identity(self) -> dict[str, Any]:
        """What decides the result, less the data. Paths give way to hashes of what they name."""
        identity = {key: value for key, value in self.config.result_shaping().items() if value not in (None, {})}
        if self.source is not None:
            code = hashlib.sha256(self.source.encode()).hexdigest()[:12]
            identity["model.family"] = f"{self.config.model.family.rpartition(':')[2]} (source {code})"
        for key in identity.keys() & {"train.init_from", "train.resume_from"} if self.origin else ():
            identity[key] = f"weights {self.origin.provenance['weights_hash'][:12]}"  # type: ignore[union-attr]
        return identity

    def check(self) -> None:
        """Find what mistakes can be found before the data is prepared."""
        if self.source is not None:
            self.blueprint(Vocabulary(size=256, end_id=255)).build(device="meta")
        if self.config.run.dir:
            run = Run(Place.of(self.config.run.dir))
            run.check(self.identity() | {DATA_KEY: (run.record() or {}).get("identity", {}).get(DATA_KEY)})

    def job(self, name: str, dataset: Dataset) -> Job:
        config, origin = self.config, self.origin
        loader.check_size(dataset, config)
        identity = self.identity() | {DATA_KEY: dataset.identity}
        if origin and dataset.tokenizer.hash != origin.tokenizer().hash:
            raise UserError(f"{origin.place} was trained with another tokenizer than {dataset.path} has. Use its data.")
        if origin and config.train.resume_from:
            _check_branch(origin, identity)
        place = Place.of(config.run.dir) if config.run.dir else storage_root() / f"runs/{name}-{digest(identity)[:8]}"
        blueprint = self.blueprint(dataset.vocabulary)
        return Job(config, Run(place), dataset, blueprint, identity, self._provenance(dataset), origin)

    def prepare(self, mapper: prepare.Mapper) -> Dataset:
        return prepare.prepare(self.config.data, mapper, self.tokenizer)

    def _provenance(self, dataset: Dataset) -> dict[str, Any]:
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        data = {"identity": dataset.identity, "path": dataset.path, "splits": dataset.splits}
        return {
            "data": data | {"tokenizer_revision": dataset.manifest["tokenizer"]["revision"]},
            "settings": self.config.model_dump(mode="json", exclude={"run"}),
            "versions": versions,
            "git_commit": _git_commit(),
            "from_scratch": self.origin.provenance["from_scratch"] if self.origin else True,
            "earlier_phase": self.origin.provenance if self.origin else None,
        }


def _continuing(config: Config, origin: ModelFolder) -> Config:
    """The settings with the origin's architecture. A setting that contradicts it is a mistake."""
    theirs = origin.blueprint.settings
    if config.train.init_from:
        theirs = theirs.continued(origin.blueprint.seq_len)
    ours = config.model.model_dump(exclude_unset=True)
    if not isinstance(theirs, OwnSettings) or not isinstance(config.model, OwnSettings):
        for key, value in ({"family": config.model.family} | ours).items():
            if key not in theirs.adjustable and value not in (None, getattr(theirs, key)):
                raise UserError(
                    f"model.{key}={value}, but the weights of {origin.place} have model.{key}={getattr(theirs, key)}. "
                    + ("Start from a recipe of their family." if key == "family" else "Leave that setting out.")
                )
    model = theirs.model_dump() | {key: value for key, value in ours.items() if value is not None}
    values = config.model_dump(exclude_unset=True) | {"model": model}
    if config.train.init_from and origin.blueprint.vocabulary.is_text == (config.data.tokenizer == "none"):
        raise UserError(f"{origin.place} and data.tokenizer={config.data.tokenizer} disagree on text or ready ids.")
    return Config.checked(values)


def _check_branch(origin: ModelFolder, identity: dict[str, Any]) -> None:
    def fixed(values: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if k == "optim.name" or not k.startswith(_A_BRANCH_MAY_CHANGE)}

    theirs = (Checkpoint(0, origin.place).manifest() or {})["identity"]
    if changed := differences(fixed(theirs), fixed(identity)):
        raise UserError(
            f"train.resume_from goes on from {origin.place} under a new length or schedule, but {'; '.join(changed)}. "
            "Use that run's config.yaml as the recipe, or take only its weights with train.init_from."
        )


def _own_source(family: str) -> str:
    where = family.rpartition(":")[0]
    file: str | None = where
    if not where.endswith(".py"):
        if "" not in sys.path:  # As for `python -m`: the `raylm` command alone would not look here.
            sys.path.append("")
        try:
            spec = importlib.util.find_spec(where)
        except (ImportError, ValueError):
            spec = None
        file = spec.origin if spec else None
    if not file or not Path(file).is_file():
        raise UserError(f"model.family={family}: cannot find {where}. Give file.py:Name or package.module:Name.")
    with tokenize.open(file) as text:
        return text.read()


def _git_commit() -> str | None:
    """Of the current folder, which holds the user's recipes and families."""
    with suppress(OSError):
        found = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=False)
        return None if found.returncode else found.stdout.strip()
    return None
