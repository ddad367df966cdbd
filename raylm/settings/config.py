"""The settings of a run: `Config` and its sections. The `model` section is in `raylm.settings.families`.

The string under each field is its entry in docs/settings.md. Run `make docs` after changing one.
"""

import codecs
import math
import os
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, model_validator

from raylm.errors import UserError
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
    parse_brackets,
)
from raylm.terminal import plural

BUILT_IN_CORPUS = "builtin"  # The value of `data.path` that names the built-in corpus.
LENGTHS = ("steps", "tokens", "epochs", "flops")  # The keys of `train` that can each set a run's length.

# The keys of `data` that say how sequences are drawn from the shards, and so do not change the shards. In pydantic's
# notation, True selects a whole value and "__all__" every item of a dict.
SERVING_SETTINGS: dict[str, Any] = {
    "seq_len": True,
    "stride": True,
    "seed": True,
    "shuffle_shards": True,
    "mixture": {"__all__": {"weight"}},
}

PATH_SETTINGS = {"train": "path", "validation": "validation_path", "test": "test_path"}  # By split.
# The keys of `data` that each source of a mixture may override.
READING_OPTIONS = (
    "field",
    "prompt_field",
    "encoding",
    "separator",
    "format",
    "delimiter",
    "quoting",
    "header",
    "subset",
    "find_splits",
)

DEFAULT_SHUFFLE_SHARDS = 8
DEFAULT_BPE_VOCAB_SIZE = 8192
MIN_BPE_VOCAB_SIZE = 257  # One id for each byte, and the end id.
MIN_VOCAB_SIZE = 2  # One token id, and the end id.

# These are far above real use, so a larger value is a mistake. Without them, it would fill the memory or overflow.
MAX_VOCAB_SIZE = 2**24
MAX_SEQ_LEN = 100_000_000
MAX_BATCH_SIZE = 1_000_000
MAX_STEPS = 10**12
MAX_EPOCHS = 10**9
MAX_SOURCES = 10_000
MAX_WORKERS = 100_000
MAX_THREADS = 1024
MAX_LR_SCALE = 10**6
MAX_HOURS = 100_000

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600}


def seconds_in(text: str) -> float:
    """Convert a duration such as `90s`, `10m` or `1.5h` to seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)", text)
    if not match:
        raise ValueError("should be a time such as 90s, 10m or 2h")
    number, unit = match.groups()
    return float(number) * _SECONDS_PER_UNIT[unit]


def _check_time(text: str) -> str:
    """Keep a duration as text, so that a saved recipe shows it as the user wrote it."""
    if seconds_in(text) > MAX_HOURS * _SECONDS_PER_UNIT["h"]:
        raise ValueError(f"should be at most {MAX_HOURS}h")
    return text


def _canonical_encoding(name: str) -> str:
    try:
        # Unlike `codecs.lookup`, decoding also refuses codecs that do not yield text, such as base64.
        b"x".decode(name, "ignore")
    except LookupError:
        raise ValueError("should name a text encoding, such as utf-8, cp1252 or gb18030") from None
    return codecs.lookup(name).name


def _single_character(text: str) -> str:
    character = "\t" if text in ("tab", "\\t") else text
    if len(character) != 1 or character in '"\r\n':
        raise ValueError("should be one character, such as | or ;, or the word tab")
    return character


BatchSize = Annotated[Count, Field(le=MAX_BATCH_SIZE)]
Workers = Annotated[Count, Field(le=MAX_WORKERS)]
LearningRateScale = Annotated[Positive, Field(le=MAX_LR_SCALE)]
Time = Annotated[str, AfterValidator(_check_time)]
Encoding = Annotated[str, AfterValidator(_canonical_encoding)]
FileFormat = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "npy", "uint16", "uint32"]
FieldName = Annotated[Name, BeforeValidator(lambda name: str(name) if type(name) is int else name)]  # Or a number.
FieldNames = Annotated[FieldName | Annotated[list[FieldName], Field(min_length=1)], Bracketed]
Delimiter = Annotated[str, AfterValidator(_single_character)]
Paths = Annotated[Name | Annotated[list[Name], Field(min_length=1)], Bracketed]


class Source(Section):
    """One corpus of a mixture. The reading options that it leaves unset are taken from `data`."""

    path: Paths
    """The source's files, in any form that `data.path` takes."""
    weight: Positive = 1.0
    """The source's fraction of the training sequences is this weight divided by the sum of all weights."""
    validation_path: Paths | None = None
    """The source's validation split, as in `data.validation_path`."""
    test_path: Paths | None = None
    """The source's test split, as in `data.test_path`."""
    field: FieldName | None = None
    """Overrides `data.field` for this source."""
    prompt_field: FieldNames | None = None
    """Overrides `data.prompt_field` for this source."""
    encoding: Encoding | None = None
    """Overrides `data.encoding` for this source."""
    separator: Name | None = None
    """Overrides `data.separator` for this source."""
    format: FileFormat | None = None
    """Overrides `data.format` for this source."""
    delimiter: Delimiter | None = None
    """Overrides `data.delimiter` for this source."""
    quoting: bool | None = None
    """Overrides `data.quoting` for this source."""
    header: bool | None = None
    """Overrides `data.header` for this source."""
    subset: Name | None = None
    """Overrides `data.subset` for this source."""
    find_splits: bool | None = None
    """Overrides `data.find_splits` for this source."""


class DataSettings(Section):
    """Where the corpus is, and how it is read, split, tokenized and cut into sequences."""

    path: Paths | None = None
    """The corpus: a file, a folder, an archive, a glob or a list of them, each local or a URI. It may also be a
    prepared data set, or `builtin`."""
    validation_path: Paths | None = None
    """The files of the validation split. Without them, `validation_fraction` of `path` is held out."""
    test_path: Paths | None = None
    """The files of the test split, which is scored once, with the best weights."""
    mixture: Annotated[dict[Name, Source], Field(max_length=MAX_SOURCES), Bracketed] = Field(default_factory=dict)
    """Several named sources with weights, to train on instead of `path`."""
    validation_fraction: Fraction = 0.05
    """The fraction of `path` that is held out for validation. 0 holds out nothing."""
    test_fraction: Fraction = 0.0
    """The fraction of `path` that is held out for the test split."""
    subset: Name | None = None
    """Which of the subsets (`configs`) in a data set's card to read. The default is the card's own."""
    find_splits: bool | None = None
    """`false` reads all of a folder as one corpus, even if its files or subfolders are named for splits."""
    format: FileFormat | None = None
    """The format of the files. By default each file's ending gives it."""
    field: FieldName = "text"
    """The field or column that holds a document, a response or a chat. `a.b` reaches into nested records and into
    lists of them."""
    prompt_field: FieldNames | None = None
    """The field or column that is read before `field`, but not scored, or a list of them; see [prompts](prompts.md)."""
    chat_template: Name | None = None
    """What lays out chats: `tokenizer`, `builtin` or a Jinja file. The default is the tokenizer's template if it has
    one. With `prompt_field`, setting this makes each record a chat of two turns."""
    delimiter: Delimiter | None = None
    """The character between the cells of a table. By default it is found among the comma, semicolon, tab and bar."""
    quoting: bool | None = None
    """`false` reads tables in which a quote is plain text. `true` confirms that a table is quoted as CSV is."""
    header: bool | None = None
    """`false` reads tables without a header; `field` is then a column's number, from 1. `true` confirms that the first
    line that names `field` is the header."""
    encoding: Encoding | None = None
    """The text encoding of the files. The default is UTF-8, unless a byte-order mark names another."""
    separator: Name | None = None
    """What separates the documents in a text file: `line`, `blank-line` or a marker string. By default each file is one
    document."""
    bad_records: Literal["stop", "skip"] = "stop"
    """Whether a record that cannot be read stops the job, or is skipped and counted."""
    min_length: Natural = 0
    """Drop documents that have fewer characters than this, or fewer token ids if the corpus is already tokenized."""
    deduplicate: bool = False
    """Keep only one copy of identical documents. If a copy is in a held-out split, that one is kept."""
    max_tokens: Count | None = None
    """Keep only the first N training tokens of each source."""
    tokenizer: Name = "bpe"
    """The tokenizer: `bpe` (trained on the corpus), `char`, `byte`, a `tokenizer.json` file or a hub name. Use `none`
    for a corpus of token ids."""
    vocab_size: Annotated[Count, Field(le=MAX_VOCAB_SIZE)] | None = None
    """The number of token ids, including the end id. `bpe` takes 8192 if this is unset, and `none` requires it."""
    codec: Name | None = None
    """Makes the corpus one of speech, and names the codec that takes the tokenizer's place: `codec2`, a mode such as
    `codec2:1300`, or a neural codec by name or folder; see [audio](audio.md)."""
    transcripts: bool | None = None
    """With `codec`, `false` trains on the speech alone, and `true` refuses recordings without text. By default,
    transcripts are read if there are any."""
    tokenizer_sample: Count = 32_000_000
    """`bpe` is trained on at most this many characters, drawn from across the training split."""
    seq_len: Annotated[Count, Field(le=MAX_SEQ_LEN)] = 256
    """The number of positions in a training sequence."""
    stride: Count | None = None
    """The number of tokens from the start of one training window to the start of the next. The default is `seq_len`.
    It applies only where [sequences](data.md#sequences) are windows."""
    seed: Natural = 1337
    """The random seed for the order of the training sequences."""
    shuffle_shards: Count | None = None
    """The least number of shards whose sequences are shuffled together. A node holds up to two such groups. The
    default is 8; see [data](data.md#order)."""
    cache_dir: Name | None = None
    """The folder for prepared data. The default is `cache` under `RAYLM_STORAGE`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mixture and (self.path or self.validation_path or self.test_path):
            raise ValueError("data.mixture replaces data.path and its splits. Give the paths in only one of them.")
        if self.validation_fraction + self.test_fraction >= 1:
            raise ValueError("data.validation_fraction and data.test_fraction leave nothing to train on. Lower them.")
        has_valid_vocab_size = self.vocab_size is not None and self.vocab_size >= MIN_VOCAB_SIZE
        if self.codec == "none" and not has_valid_vocab_size:
            raise ValueError("data.codec=none needs data.vocab_size: the number of ids, plus one for the end id.")
        if self.codec and self.chat_template:
            raise ValueError("data.chat_template lays out text, and data.codec is for speech. Leave one of them out.")
        if self.transcripts is not None and not self.codec:
            raise ValueError("data.transcripts is for speech. Leave it out, or set data.codec.")
        if self.tokenizer == "none" and not has_valid_vocab_size and not self.codec:
            raise ValueError("data.tokenizer=none needs data.vocab_size: the number of ids, plus one for the end id.")
        if self.tokenizer == "bpe" and self.bpe_size < MIN_BPE_VOCAB_SIZE and not self.codec:
            raise ValueError(f"data.vocab_size={self.vocab_size} cannot hold 256 bytes and the end id. Raise it.")
        for source in self.sources().values():
            prompt_fields = [source.prompt_field] if isinstance(source.prompt_field, str) else source.prompt_field
            if prompt_fields and self.transcripts is False:
                raise ValueError("data.transcripts=false reads no data.prompt_field. Leave one of them out.")
            if self.codec and source.field == "text":
                continue  # That is the default, with which the field that holds the speech is found by its name.
            if str(source.field).casefold() in map(str.casefold, prompt_fields or []):
                raise ValueError(
                    f"data.prompt_field and data.field both name {source.field!r}. Name the response in data.field."
                )
        if self.stride and self.stride > self.seq_len:
            raise ValueError(f"data.stride={self.stride} would skip tokens. Lower it to data.seq_len={self.seq_len}.")
        return self

    @property
    def is_text(self) -> bool:
        """Whether the corpus is text, and not token ids or speech."""
        return self.tokenizer != "none" and not self.codec

    @property
    def bpe_size(self) -> int:
        """The vocabulary size that a BPE tokenizer is trained to."""
        return self.vocab_size or DEFAULT_BPE_VOCAB_SIZE

    def sources(self) -> dict[str, Source]:
        """Return the sources by name, with their reading options filled in. A single corpus has the name ""."""
        reading_options = self.model_dump(include=set(READING_OPTIONS))
        if self.path:
            paths = self.model_dump(include={"path", "validation_path", "test_path"})
            return {"": Source(**paths, **reading_options)}
        sources = {}
        for name, source in sorted(self.mixture.items()):
            values = reading_options | source.model_dump(exclude_none=True)
            sources[name] = Source(**values)
        return sources


class TrainSettings(Section):
    """A run's length and batch size, where it starts from, and how often it logs, evaluates and saves."""

    steps: Annotated[Count, Field(le=MAX_STEPS)] | None = None
    """The run's length in steps. Give at most one of `steps`, `tokens`, `epochs` and `flops`. The default is one
    epoch."""
    tokens: Count | None = None
    """The run's length in tokens, rounded up to whole steps."""
    epochs: Annotated[Positive, Field(le=MAX_EPOCHS)] | None = None
    """The run's length in passes over the training sequences, rounded up to whole steps."""
    flops: Positive | None = None
    """The run's length in training FLOPs, as `raylm plan` counts them, rounded up to whole steps. The run stores that
    number as its `steps`."""
    batch_size: BatchSize = 32
    """The global batch size: the number of sequences in a step, over all workers."""
    micro_batch_size: Count | None = None
    """The number of sequences in one forward and backward pass. Lower it to save memory; gradients are accumulated.
    The default is a worker's whole part of the batch. raylm makes micro-batches smaller so that all workers get equal
    work. It changes only rounding, except in [some families of your own](training.md#steps-batches-and-workers)."""
    seed: Natural = 0
    """The random seed for the initial weights, dropout and masks."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    """`bf16` and `fp16` use autocast with float32 weights. `auto` is `bf16` on a GPU that supports it, and `fp32`
    elsewhere."""
    compile: bool | Literal["auto"] = False
    """Use `torch.compile`. Compiling takes half a minute or more, so it pays off only in long runs. `auto` compiles on
    a GPU only."""
    recompute: bool = False
    """Use activation checkpointing, which saves memory by recomputing activations in the backward pass."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """How the model is spread over the workers. With `ddp`, each holds all of it. `fsdp` shards the weights, gradients
    and optimizer state. It changes only rounding, so a resume may change it."""
    max_skips: Natural = 0
    """The number of consecutive updates that may be skipped because the loss or the gradient is not finite. One more
    ends the run."""
    log_every: Count = 10
    """Write a record to `metrics.jsonl` every N steps."""
    log_layer_norms: bool = False
    """Also log the norms of each layer's weights and gradient, which show where a spike begins."""
    profile: Count | Annotated[tuple[Count, Count], Bracketed] | None = None
    """Steps to trace with torch's profiler: `[first, last]`, or a number of steps, which follow a short warm-up. See
    [training](training.md#profiling)."""
    eval_every: Natural = 200
    """Evaluate every N steps. 0 evaluates only after the last step."""
    eval_rows: Count = 512
    """The number of sequences from each source in an evaluation during training. They are spread evenly over the
    validation split."""
    eval_at_start: bool = False
    """Also evaluate before the first step."""
    sample_every: Natural = 5
    """Generate a sample at every Nth evaluation and at the last one. 0 generates none."""
    sample_prompt: str = "Once upon a time"
    """The prompt that the samples continue, or that a model of speech speaks. On examples with prompts, the default is
    that of the first held-out example."""
    checkpoint_every: Count | Literal["epoch"] | Time = "10m"
    """How often to save a checkpoint: a number of steps, `epoch`, or a time such as `10m`."""
    keep_checkpoints: Count = 2
    """Keep the newest N checkpoints. The best one, and the last one before a `wsd` decay, are kept as well."""
    init_from: Name | None = None
    """Start from the weights, architecture and tokenizer of this model folder, run folder or hub name."""
    resume_from: Name | None = None
    """Branch off this checkpoint or run folder under a new schedule, keeping its optimizer state and its position in
    the data."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        lengths = [f"train.{key}" for key in LENGTHS if getattr(self, key)]
        if len(lengths) > 1:
            raise ValueError(f"{' and '.join(lengths)} each set the run's length. Give only one.")
        if self.init_from and self.resume_from:
            raise ValueError("train.init_from and train.resume_from each say where to start. Give only one.")
        return self

    @property
    def has_own_sample_prompt(self) -> bool:
        return self.sample_prompt not in ("", TrainSettings.model_fields["sample_prompt"].default)

    def step_count(self, sequences_per_epoch: int, tokens_per_sequence: float) -> int:
        """Return the run's length in steps, whichever unit it was given in."""
        assert self.flops is None, "Config.with_steps_for_flops must come first."
        if self.steps:
            return self.steps
        if self.tokens:
            sequences = self.tokens / tokens_per_sequence
        else:
            epochs = self.epochs or 1
            sequences = epochs * sequences_per_epoch
        # Rounding first keeps a floating-point error, as in 10.000000000000002, from adding a step.
        steps = round(sequences / self.batch_size, 9)
        return max(1, math.ceil(steps))


class OptimSettings(Section):
    """The optimizer and the learning-rate schedule."""

    name: Literal["adamw", "adamw8bit", "muon", "sgd"] = "adamw"
    """The optimizer. `muon` trains the hidden matrices with Muon and the rest with AdamW. `adamw8bit` needs the extra
    `8bit`."""
    lr: Positive = 1e-3
    """The peak learning rate. Each parameter group trains at a multiple of it, which `raylm plan` prints."""
    embedding_lr_scale: LearningRateScale = 1.0
    """The learning-rate multiplier for embeddings that are not tied to the output matrix."""
    muon_lr_scale: LearningRateScale = 5.0
    """The learning-rate multiplier for the matrices that Muon trains."""
    weight_decay: NonNegative = 0.1
    """The weight decay, which is decoupled except in `sgd`. Each family's page says which parameters it applies to."""
    betas: Annotated[tuple[Fraction, Fraction], Bracketed] = (0.9, 0.95)
    """AdamW's decay rates for the first and second moments."""
    eps: Positive = 1e-8
    """The ε in the denominator of AdamW's update."""
    momentum: Fraction = 0.9
    """The momentum of `sgd` and `muon`."""
    schedule: Literal["cosine", "linear", "constant", "wsd", "one-cycle", "one-cycle-linear"] = "cosine"
    """The learning-rate schedule; see [training](training.md#schedules)."""
    warmup: NonNegative = 0.05
    """The length of the warm-up in steps. A value below 1 is a fraction of the run."""
    warmup_from_zero: bool = False
    """Give the first step a learning rate of 0, instead of starting one step into the warm-up."""
    decay: Share = 0.2
    """The fraction of the run over which `wsd` decays the learning rate."""
    final_lr_scale: Share = 0.1
    """The learning rate at the end of the run, as a fraction of the peak."""
    clip: NonNegative = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    average: Annotated[Fraction, Field(gt=0)] | None = None
    """Also keep a moving average of the weights, with this decay for each step, such as 0.99."""


def _as_list(value: Any) -> Any:
    """Accept a single name in place of a list of them."""
    value = parse_brackets(value)
    return [value] if isinstance(value, str) else value


class EvalSettings(Section):
    """The downstream tasks that a model is scored on. They never change the weights."""

    tasks: Annotated[list[Name], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Task files in JSON Lines, or the names or YAML files of lm-eval's tasks, which need the extra `tasks`."""
    limit: Count | None = None
    """Score at most this many items of each task."""


def _default_from_environment(variable: str) -> Any:
    """Return a field whose default is the environment variable's value, or "auto" if that is unset."""
    return Field(default_factory=lambda: os.environ.get(variable) or "auto", validate_default=True)


WorkerCount = Annotated[
    Literal["auto"] | Annotated[Natural, Field(le=MAX_WORKERS)] | tuple[Workers, Workers], Bracketed
]


class ClusterSettings(Section):
    """The workers and the Ray cluster that they run on."""

    workers: WorkerCount = _default_from_environment("RAYLM_WORKERS")
    """The number of workers, or an elastic range `[min, max]`. 0 trains in this process, without Ray. `auto` is one
    worker for each GPU, or one worker if there is no GPU."""
    device: Literal["auto", "cpu", "cuda"] = _default_from_environment("RAYLM_DEVICE")
    """The device to train on. `auto` is `cuda` if the cluster has GPUs or can start nodes that have them."""
    gpus_per_worker: Annotated[Positive, Field(le=1)] = 1.0
    """The fraction of a GPU that each worker reserves. Below 1, several one-worker trials of a sweep share a GPU."""
    threads: Annotated[Count, Field(le=MAX_THREADS)] | None = None
    """The number of CPU threads for each worker. By default the cores are divided among the workers."""
    address: Name | None = None
    """The address of a Ray cluster to join. By default a Ray job uses its own cluster, and any other command starts a
    private one on this machine."""
    autoscales: bool = False
    """Wait for nodes that have not started yet. Set this under KubeRay; the autoscaler of `ray up` is detected."""
    max_failures: Natural = 3
    """The number of consecutive restarts that may fail without reaching a new checkpoint."""
    timeout: Time = "30m"
    """How long a worker waits for the others in a collective before the workers are restarted. It must be longer than
    compiling a model or saving a checkpoint takes."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.workers, tuple) and self.workers[0] > self.workers[1]:
            raise ValueError(f"cluster.workers={list(self.workers)} is [min, max]. Put the smaller number first.")
        return self


class RunSettings(Section):
    """Where a run is stored and logged."""

    dir: Name | None = None
    """The run folder, as a local path or a URI. The default is `runs/<recipe>-<hash>` under `RAYLM_STORAGE`."""
    trackers: Annotated[list[Literal["tensorboard", "mlflow"]], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Where else to log the metrics: any of `tensorboard` and `mlflow`. Each needs the extra of its name."""


class WandbSettings(Section):
    """Logging to Weights & Biases."""

    project: Name | None = None
    """The Weights & Biases project. Nothing is sent unless this is set."""
    name: Name | None = None
    """The run's name in the project. The default is the name of the run folder."""
    entity: Name | None = None
    """The team or user that owns the project."""
    group: Name | None = None
    """The run's group in the project. A sweep puts all its trials in one group."""


# The settings of any family. `SerializeAsAny` dumps the subclass's fields, and not only those of `ModelSettings`.
AnyModelSettings = Annotated[SerializeAsAny[ModelSettings], BeforeValidator(parse_model_settings)]


class WorkerLimit(NamedTuple):
    workers: int
    reason: str  # It names the setting, and completes a sentence after "because".


class Config(Section):
    """All the settings of a run. `raylm.settings.recipe.load` builds one from a recipe and overrides."""

    model: AnyModelSettings = Field(default_factory=GPTSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    optim: OptimSettings = Field(default_factory=OptimSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    run: RunSettings = Field(default_factory=RunSettings)
    wandb: WandbSettings = Field(default_factory=WandbSettings)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.model.check_seq_len(self.data.seq_len)
        if self.train.parallel == "fsdp" and self.model.unshardable_because:
            raise ValueError(
                f"train.parallel=fsdp cannot shard model.family={self.model.family}, because "
                f"{self.model.unshardable_because}. Use train.parallel=ddp."
            )
        if self.train.parallel == "fsdp" and self.optim.name == "adamw8bit":
            raise ValueError("train.parallel=fsdp cannot shard the state of optim.name=adamw8bit. Use adamw or muon.")
        return self

    def worker_limit(self, depends_on_micro_batches: bool = False) -> WorkerLimit:
        """Return the most workers that can all get work in a step. The argument is that of `Job`."""
        batch_size = self.train.batch_size
        micro_batch_size = self.train.micro_batch_size
        if micro_batch_size and micro_batch_size > 1 and depends_on_micro_batches:
            micro_batches = math.ceil(batch_size / micro_batch_size)
            reason = (
                f"train.micro_batch_size={micro_batch_size} cuts a batch into {plural(micro_batches, 'part')}, and "
                "smaller ones would change this model's result. Lower it to use more workers"
            )
            return WorkerLimit(micro_batches, reason)
        reason = f"train.batch_size={batch_size} has no sequence for any other. Raise it to use more workers"
        return WorkerLimit(batch_size, reason)

    def with_steps_for_flops(self, flops_per_sequence: float) -> Self:
        """Return these settings with `train.steps` in place of `train.flops`, which only the model can convert."""
        if self.train.flops is None:
            return self
        flops_per_step = flops_per_sequence * self.train.batch_size
        if self.train.flops > MAX_STEPS * flops_per_step:
            raise UserError(
                f"train.flops={self.train.flops:g} is more than {MAX_STEPS:,} steps of {flops_per_step:.3g} FLOPs. "
                "Lower it."
            )
        steps = max(1, math.ceil(round(self.train.flops / flops_per_step, 9)))
        return self.model_copy(update={"train": self.train.model_copy(update={"flops": None, "steps": steps})})

    def to_yaml(self) -> str:
        """Return these settings as a recipe. It leaves out `run.dir`, so that it can be run in any folder."""
        values = self.model_dump(mode="json", exclude={"run"})
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)

    def result_shaping(self) -> dict[str, Any]:
        """Return the settings that decide a run's result, by dotted key. A resumed run must not change them.

        The settings that decide the prepared data are left out, because the data set itself is compared.
        """
        included: Any = {
            "model": True,
            "optim": True,
            "data": SERVING_SETTINGS,
            "train": {*LENGTHS, "batch_size", "seed", "precision", "eval_rows", "init_from", "resume_from"},
        }
        return flatten(self.model_dump(mode="json", include=included))
