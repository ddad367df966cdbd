"""The settings of a run. Those of the model families are in `raylm.models.settings`."""

import codecs
import math
import os
import re
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, model_validator

from raylm.settings.families import GPTSettings, ModelSettings, parse_model_settings
from raylm.settings.section import (
    Bracketed,
    Count,
    Fraction,
    Name,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    flatten,
)

BUILT_IN_CORPUS = "builtin"
LENGTHS = ("steps", "tokens", "epochs")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def seconds_in(text: str) -> float:
    """`90s`, `10m` or `1.5h` in seconds."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)", text)):
        raise ValueError("should be a time such as 90s, 10m or 2h")
    return float(match[1]) * _SECONDS[match[2]]


def _time(text: str) -> str:
    seconds_in(text)
    return text


def _encoding(name: str) -> str:
    try:
        b"x".decode(name, "ignore")
    except LookupError:
        raise ValueError("should name a text encoding, such as utf-8, cp1252 or gb18030") from None
    return codecs.lookup(name).name


Time = Annotated[str, AfterValidator(_time)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Paths = Annotated[Name | Annotated[list[Name], Field(min_length=1)], Bracketed]


class Source(Section):
    """One part of a mixture. What it leaves out, it takes from `data`."""

    path: Paths
    """Its files, as in `data.path`."""
    weight: Positive = 1.0
    """Its share of the training rows is this over the sum of the weights."""
    validation_path: Paths | None = None
    """As in `data`."""
    test_path: Paths | None = None
    """As in `data`."""
    field: Name | None = None
    """As in `data`."""
    encoding: Encoding | None = None
    """As in `data`."""
    separator: Name | None = None
    """As in `data`."""


class DataSettings(Section):
    path: Paths | None = None
    """A file, folder, glob or list of them, local or a URI; a prepared data set; or `builtin`."""
    validation_path: Paths | None = None
    """The validation split. Without it, `validation_fraction` of `path` is held out."""
    test_path: Paths | None = None
    """The test split, scored once on the best weights."""
    mixture: Annotated[dict[Name, Source], Bracketed] = Field(default_factory=dict)
    """Named sources with weights, instead of `path`."""
    validation_fraction: Fraction = 0.05
    """The share of `path` held out for validation; 0 for none."""
    test_fraction: Fraction = 0.0
    """The share of `path` held out for the test."""
    field: Name = "text"
    """The field or column that holds a document. `a.b` reaches into nested JSON."""
    encoding: Encoding | None = None
    """The files' encoding. By default UTF-8, or what a byte-order mark says."""
    separator: Name | None = None
    """What parts documents in a text file: `line`, `blank-line` or a marker. By default a file is one document."""
    bad_records: Literal["stop", "skip"] = "stop"
    """Whether a record that cannot be read stops the job, or is skipped and counted."""
    min_length: Natural = 0
    """Drop documents with fewer characters (or ready ids) than this."""
    deduplicate: bool = False
    """Keep one copy of identical documents: the held-out one, if there is one."""
    max_tokens: Count | None = None
    """Keep only this many training tokens of each source, from its start."""
    tokenizer: Name = "bpe"
    """`bpe` (trained on the corpus), `char`, `byte`, `none` for ready ids, a `tokenizer.json`, or a hub name."""
    vocab_size: Count | None = None
    """Ids in all, the end id included. For `bpe` (8192 if unset) and `none` (required)."""
    tokenizer_sample: Count = 32_000_000
    """`bpe` is trained on at most this many characters, drawn from across the training split."""
    seq_len: Count = 256
    """Positions in a row."""
    stride: Count | None = None
    """Tokens from the start of one training window to the next. By default `seq_len`."""
    seed: Natural = 1337
    """Fixes the order of the rows."""
    cache_dir: Name | None = None
    """Where prepared data goes. By default `cache` under `RAYLM_STORAGE`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mixture and (self.path or self.validation_path or self.test_path):
            raise ValueError("data.mixture stands instead of data.path and its splits. Give the paths in one of them.")
        if self.validation_fraction + self.test_fraction >= 1:
            raise ValueError("data.validation_fraction and data.test_fraction leave nothing to train on. Lower them.")
        if self.tokenizer == "none" and not 2 <= (self.vocab_size or 0) <= 2**24:
            raise ValueError("data.tokenizer=none needs data.vocab_size: the number of ids, plus one for the end id.")
        if self.tokenizer == "bpe" and self.bpe_size < 257:
            raise ValueError(f"data.vocab_size={self.vocab_size} cannot hold 256 bytes and the end id. Raise it.")
        if (self.stride or 0) > self.seq_len:
            raise ValueError(f"data.stride={self.stride} would skip tokens. Lower it to data.seq_len={self.seq_len}.")
        return self

    @property
    def bpe_size(self) -> int:
        return self.vocab_size or 8192

    def sources(self) -> dict[str, Source]:
        """The sources by name, each with all its settings. A plain corpus is one source without a name."""
        shared = self.model_dump(include={"field", "encoding", "separator"})
        if self.path:
            paths = self.model_dump(include={"path", "validation_path", "test_path"})
            return {"": Source(**paths, **shared)}
        return {name: Source(**shared | it.model_dump(exclude_none=True)) for name, it in sorted(self.mixture.items())}


class TrainSettings(Section):
    steps: Count | None = None
    """The run's length in steps. Give one of `steps`, `tokens` and `epochs`; with none, it is one epoch."""
    tokens: Count | None = None
    """The run's length in tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """The run's length in passes over the training rows, rounded up to whole steps."""
    batch_size: Count = 32
    """Rows in a step, over all workers."""
    micro_batch_size: Count | None = None
    """Rows in one pass through the model. Lower it to save memory. By default a worker's whole share."""
    seed: Natural = 0
    """Fixes the initial weights, dropout and masks."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    """`bf16` and `fp16` are autocast over float32 weights. `auto` is `bf16` on a GPU that has it, else `fp32`."""
    compile: bool = False
    """Use `torch.compile`. It takes half a minute or more, so it pays in long runs."""
    recompute: bool = False
    """Recompute activations in the backward pass: less memory, more time."""
    max_skips: Natural = 0
    """Updates in a row that may be skipped for a loss or gradient that is not finite. One more ends the run."""
    log_every: Count = 10
    """Steps between records in `metrics.jsonl`."""
    eval_every: Natural = 200
    """Steps between evaluations; 0 for the last step only."""
    eval_rows: Count = 512
    """Rows of each source in an evaluation during training, spread evenly over the validation split."""
    eval_at_start: bool = False
    """Evaluate before the first step too."""
    sample_every: Natural = 5
    """Write a sample at every so-manyth evaluation and at the last; 0 for none."""
    sample_prompt: str = "Once upon a time"
    """What the samples continue."""
    checkpoint_every: Count | Literal["epoch"] | Time = "10m"
    """Steps, `epoch`, or a time such as `10m`."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay. The best one and the last before a `wsd` decay stay too."""
    init_from: Name | None = None
    """Start from these weights, with their architecture and tokenizer: a model or run folder, or a hub name."""
    resume_from: Name | None = None
    """Branch off this checkpoint (or a run's) with its optimizer and place in the data, under a new schedule."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(given := [f"train.{key}" for key in LENGTHS if getattr(self, key)]) > 1:
            raise ValueError(f"{' and '.join(given)} each set the run's length. Give only one.")
        if self.init_from and self.resume_from:
            raise ValueError("train.init_from and train.resume_from each say where to start. Give only one.")
        return self

    def step_count(self, rows_per_epoch: int, tokens_per_row: float) -> int:
        if self.steps:
            return self.steps
        rows = self.tokens / tokens_per_row if self.tokens else (self.epochs or 1) * rows_per_epoch
        return max(1, math.ceil(round(rows / self.batch_size, 9)))


class OptimSettings(Section):
    name: Literal["adamw", "adamw8bit", "muon", "sgd"] = "adamw"
    """`muon` trains the hidden matrices with Muon and the rest with AdamW. `adamw8bit` needs the extra `8bit`."""
    lr: Positive = 1e-3
    """The peak learning rate. Every parameter group's rate is a multiple of it; `raylm plan` prints them."""
    embedding_lr_scale: Positive = 1.0
    """The multiple for embedding tables that are not the output matrix too."""
    muon_lr_scale: Positive = 5.0
    """The multiple for the matrices that Muon trains."""
    weight_decay: NonNegative = 0.1
    """Decoupled, but for `sgd`. Each family's page says what it applies to."""
    betas: Annotated[tuple[Fraction, Fraction], Bracketed] = (0.9, 0.95)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's ε."""
    momentum: Fraction = 0.9
    """For `sgd` and `muon`."""
    schedule: Literal["cosine", "linear", "constant", "wsd", "one-cycle", "one-cycle-linear"] = "cosine"
    """The rate's course; see [training](training.md#schedules)."""
    warmup: NonNegative = 0.05
    """Steps of warm-up, or below 1 their share of the run."""
    warmup_from_zero: bool = False
    """Let the first step's rate be 0, rather than one step up the warm-up."""
    decay: Share = 0.2
    """The share of the run over which `wsd` decays."""
    final_lr_scale: Share = 0.1
    """The rate at the end, as a multiple of the peak."""
    clip: NonNegative = 1.0
    """The largest gradient norm; 0 for no clipping."""


def _from_environment(variable: str) -> Any:
    return Field(default_factory=lambda: os.environ.get(variable) or "auto", validate_default=True)


class ClusterSettings(Section):
    workers: Annotated[Literal["auto"] | Natural | tuple[Count, Count], Bracketed] = _from_environment("RAYLM_WORKERS")
    """A number; `[min, max]`; 0 to train in this process without Ray; or `auto`: one per GPU, else one."""
    device: Literal["auto", "cpu", "cuda"] = _from_environment("RAYLM_DEVICE")
    """`auto` is `cuda` where the cluster has GPUs or can start some."""
    gpus_per_worker: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Below 1, several one-worker trials of a sweep share a GPU."""
    threads: Count | None = None
    """CPU threads of each worker. By default the cores are shared out."""
    address: Name | None = None
    """A Ray cluster to join. By default the job's own, or else a private one on this machine."""
    autoscales: bool = False
    """Wait for nodes that are not there yet. Needed under KubeRay; the autoscaler of `ray up` is found by itself."""
    max_failures: Natural = 3
    """Restarts in a row that may fail to reach a new checkpoint."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.workers, tuple) and self.workers[0] > self.workers[1]:
            raise ValueError(f"cluster.workers={list(self.workers)} is [min, max]. Put the smaller number first.")
        return self


class RunSettings(Section):
    dir: Name | None = None
    """The run folder, local or a URI. By default `runs/<recipe>-<hash>` under `RAYLM_STORAGE`."""


class WandbSettings(Section):
    project: Name | None = None
    """The Weights & Biases project. Nothing is sent without it."""
    name: Name | None = None
    """The run's name there. By default the run folder's."""
    entity: Name | None = None
    """The team or user that owns the project."""
    group: Name | None = None
    """The run's group. A sweep puts its trials in one."""


class Config(Section):
    """All settings of a run. `raylm.recipe` builds one from a recipe and overrides."""

    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(parse_model_settings)] = Field(
        default_factory=GPTSettings
    )
    data: DataSettings = Field(default_factory=DataSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    optim: OptimSettings = Field(default_factory=OptimSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    run: RunSettings = Field(default_factory=RunSettings)
    wandb: WandbSettings = Field(default_factory=WandbSettings)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.model.check_row_length(self.data.seq_len)
        return self

    def to_yaml(self) -> str:
        """A recipe for the same run in any folder."""
        return yaml.safe_dump(self.model_dump(mode="json", exclude={"run"}), sort_keys=False, allow_unicode=True)

    def result_shaping(self) -> dict[str, Any]:
        """The settings that, with the prepared data, decide the result. A resume must keep them."""
        shaping: Any = {
            "model": True,
            "optim": True,
            "data": {"seq_len": True, "stride": True, "seed": True, "mixture": {"__all__": {"weight"}}},
            "train": {*LENGTHS, "batch_size", "seed", "precision", "eval_rows", "init_from", "resume_from"},
        }
        return flatten(self.model_dump(mode="json", include=shaping))
