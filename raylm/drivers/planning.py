"""`raylm plan`: the size and cost of a run, computed without training or preparing any data."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raylm.data.build import prepare
from raylm.data.dataset import Dataset
from raylm.data.loader import BatchLoader
from raylm.drivers import micro_batching
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.monitor import format_epochs
from raylm.drivers.sizing import ASSUMED_MFU, Sizing
from raylm.models.family import Family
from raylm.settings.config import Config
from raylm.settings.gpus import GPU
from raylm.terminal import duration, html_facts, html_table, plural, size, warn
from raylm.training import schedule
from raylm.training.optimizers import OPTIMIZERS, assign_parameters
from raylm.training.simulation import NEEDS_VALUES
from raylm.vocabulary import Vocabulary

WEIGHT_AND_GRADIENT_BYTES = 8  # For each parameter. Both stay float32 under mixed precision.
AVERAGE_BYTES = 4  # For each parameter, with `optim.average`.
GUESSED_CHAR_VOCAB_SIZE = 100  # About the number of distinct characters in English text.
# A larger model or micro-batch is meant for a GPU, so a step on a CPU is not worth the time that simulating it takes.
MAX_CPU_PARAMETERS = 50_000_000
MAX_CPU_MICRO_BATCH_TOKENS = 16_384
_NOT_KNOWN_YET = "known after `raylm prepare`"


@dataclass(frozen=True)
class Plan:
    """A run's size. A field that depends on the data is None until the data is prepared."""

    parameters: int
    vocab_size: int
    flops_per_token: float
    memory_bytes: int  # Weights, gradients and optimizer state (with any average) on each worker, without activations.
    tokens_per_step: float
    steps: int | None
    tokens: float | None
    epochs: dict[str, float] | None  # By source.
    groups: list[dict[str, Any]]  # The optimizer's parameter groups.
    workers: int = 1
    idle_workers: int = 0  # How many more were asked for than can get work. A run does not take them.
    idle_reason: str | None = None
    precision: str = "fp32"
    parallel: str = "ddp"
    micro_batch_size: int | None = None
    is_large: bool = False  # Whether the run is plainly meant for a GPU.
    # The most that one worker's tensors hold at once. It is None for a large run if no GPU was named, and for
    # a model whose code needs the values of its tensors.
    peak_memory_bytes: int | None = None
    # The other fields are None unless a GPU was named.
    gpu: str | None = None
    usable_memory_bytes: int | None = None
    fits: bool | None = None
    largest_micro_batch: int | None = None  # 0 if not even one sequence fits.
    fitting_kinds: list[str] | None = None  # The values of `train.parallel` that fit with this micro-batch size.
    mfu: float | None = None  # It is assumed, and not measured.
    hours: float | None = None
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = self.facts()
        width = max(map(len, lines))
        return "\n".join(f"{name:<{width}}  {value}" for name, value in lines.items())

    def _repr_html_(self) -> str:
        lines = self.facts()
        if self.warnings:
            lines["Warning"] = " ".join(self.warnings)
        rows = [
            [group["group"], group["optimizer"], f"{group['parameters']:,}", group["lr"], group["weight_decay"]]
            for group in self.groups
        ]
        return html_facts(lines) + html_table(["Group", "Optimizer", "Parameters", "Peak rate", "Weight decay"], rows)

    def facts(self) -> dict[str, str]:
        """The labelled lines that `raylm plan` prints."""
        lines = {
            "Parameters": f"{self.parameters:,}",
            "Vocabulary": f"{self.vocab_size:,} ids",
            "Steps": _NOT_KNOWN_YET,
            "Tokens": _NOT_KNOWN_YET,
            "Epochs": _NOT_KNOWN_YET,
            "FLOPs": f"{self.flops_per_token:.3g} per token",
            "Memory": f"{size(self.memory_bytes)} for one copy of the weights, gradients and optimizer state",
        }
        if self.steps:
            lines["Steps"] = f"{plural(self.steps, 'step')} of {self.tokens_per_step:,.0f} tokens"
        if self.tokens:
            lines["Tokens"] = f"{self.tokens:,.0f}"
            lines["FLOPs"] += f", {self.flops_per_token * self.tokens:.2e} in all"
        if self.epochs:
            lines["Epochs"] = format_epochs(self.epochs)
        else:
            lines["Vocabulary"] += ", before the data is prepared"
        return lines | self._hardware_facts()

    def _hardware_facts(self) -> dict[str, str]:
        lines = {"Workers": f"{self.workers} × {self.gpu or 'CPU'}, in {self.precision}"}
        if self.idle_workers:
            lines["Workers"] += f". {self.idle_workers} more would idle and are not taken, because {self.idle_reason}"

        if self.gpu is None and self.is_large:
            del lines["Workers"]
            lines["Peak memory"] = "name a GPU to count it, as in --gpu H100"
        elif self.peak_memory_bytes is None:
            lines["Peak memory"] = "unknown, because the model reads the values of its tensors; try `raylm check`"
        else:
            peak = size(self.peak_memory_bytes)
            lines["Peak memory"] = f"{peak} per worker with activations, in micro-batches of {self.micro_batch_size}"
        if self.fits is not None:
            lines["Fits"] = self._verdict()
            if self.workers > 1:
                kinds = " and ".join(self.fitting_kinds or ["neither kind"])
                lines["Parallel"] = f"train.parallel={self.parallel}; with this micro-batch, {kinds} would fit"

        if self.gpu and self.hours is not None:
            time = duration(3600 * self.hours)
            lines["Time"] = f"{time} at an assumed MFU of {self.mfu:.0%}; `raylm check` measures the real one"
        return lines

    def _verdict(self) -> str:
        usable = f"{size(self.usable_memory_bytes or 0)} usable"
        if self.fits:
            return f"yes, in the {usable}; the largest micro-batch that fits is {self.largest_micro_batch}"
        if self.largest_micro_batch:
            return f"no, not in the {usable}; set train.micro_batch_size={self.largest_micro_batch} or less"
        remedies = "train.recompute=true, or train.parallel=fsdp with more cluster.workers"
        return f"no, not even one sequence fits the {usable}; try {remedies}"


class _RunLength(NamedTuple):
    steps: int | None
    epochs: dict[str, float] | None
    tokens_per_sequence: float


def plan(config: Config, gpu: GPU | None = None, mfu: float | None = None) -> Plan:
    builder = JobBuilder.of(config)
    config = builder.config
    dataset = prepare.find_prepared(config.data, builder.tokenizer) if config.data.sources() else None
    vocabulary = dataset.vocabulary if dataset else expected_vocabulary(builder)
    blueprint = builder.blueprint(vocabulary)
    model = blueprint.build(device="meta")

    if config.train.flops:
        config = config.with_steps_for_flops(model.flops_per_token() * _tokens_per_sequence(config, dataset))
    steps, epochs, tokens_per_sequence = _run_length(config, dataset)
    if config.train.tokens and not steps:
        steps = config.train.step_count(0, tokens_per_sequence)  # A length in tokens does not depend on the data.
    batch_size = config.train.batch_size
    groups = _parameter_groups(model, config)
    planned = Plan(
        parameters=model.parameter_count(),
        vocab_size=model.vocabulary.size,
        flops_per_token=model.flops_per_token(),
        memory_bytes=_memory_bytes(groups, config),
        tokens_per_step=tokens_per_sequence * batch_size,
        steps=steps,
        tokens=steps * tokens_per_sequence * batch_size if steps else steps,
        epochs=epochs,
        groups=groups,
        warnings=schedule.peak_warnings(config.optim, steps) if steps else [],
    )
    for warning in planned.warnings:
        warn(warning)
    is_fixed = micro_batching.must_be_fixed(blueprint)
    if is_fixed:
        config = micro_batching.with_fixed_size(config)
    return _on_hardware(planned, Sizing(config, blueprint, gpu, is_fixed), mfu or ASSUMED_MFU)


def _on_hardware(planned: Plan, sizing: Sizing, mfu: float) -> Plan:
    micro_batch_tokens = sizing.micro_batch_size * sizing.config.data.seq_len
    idle_workers = sizing.requested_workers - sizing.workers
    planned = replace(
        planned,
        workers=sizing.workers,
        idle_workers=idle_workers,
        idle_reason=sizing.worker_limit.reason if idle_workers else None,
        precision=sizing.precision,
        parallel=sizing.config.train.parallel,
        is_large=planned.parameters > MAX_CPU_PARAMETERS or micro_batch_tokens > MAX_CPU_MICRO_BATCH_TOKENS,
        micro_batch_size=sizing.micro_batch_size,
    )
    if sizing.gpu is None and planned.is_large:
        return planned
    with suppress(*NEEDS_VALUES):
        planned = replace(
            planned, peak_memory_bytes=sizing.peak_memory_bytes(sizing.micro_batch_size, planned.parallel)
        )
    if sizing.gpu is None:
        return planned

    hours = sizing.hours(planned.flops_per_token * planned.tokens, mfu) if planned.tokens else None
    planned = replace(planned, gpu=sizing.gpu.name, usable_memory_bytes=sizing.usable_bytes, mfu=mfu, hours=hours)
    if planned.peak_memory_bytes is None:
        return planned
    return replace(
        planned,
        fits=planned.peak_memory_bytes <= sizing.usable_bytes,
        largest_micro_batch=sizing.largest_micro_batch(),
        fitting_kinds=sizing.fitting_kinds(),
    )


def _can_count_sequences(dataset: Dataset) -> bool:
    """Whether that needs no download. A remote data set keeps the counts of its examples."""
    return dataset.place.is_local or bool(dataset.example_kinds)


def _tokens_per_sequence(config: Config, dataset: Dataset | None) -> float:
    if dataset is None or not _can_count_sequences(dataset):
        return config.data.seq_len
    return BatchLoader(dataset, config).tokens_per_sequence


def _run_length(config: Config, dataset: Dataset | None) -> _RunLength:
    seq_len = float(config.data.seq_len)
    if dataset is None:
        return _RunLength(config.train.steps, None, seq_len)
    if _can_count_sequences(dataset):
        loader = BatchLoader(dataset, config)
        return _RunLength(loader.steps, loader.epochs(loader.steps), loader.tokens_per_sequence)

    # An exact count would have to download the shards, so estimate it from the manifest.
    stride = config.data.stride or config.data.seq_len
    sequences = max(1, dataset.totals("train")["tokens"] // stride)
    steps = config.train.step_count(sequences, seq_len)
    return _RunLength(steps, {"": steps * config.train.batch_size / sequences}, seq_len)


def _parameter_groups(model: Family, config: Config) -> list[dict[str, Any]]:
    return [
        {
            "group": assignment.name,
            "optimizer": assignment.optimizer,
            "parameters": sum(parameter.numel() for parameter in assignment.parameters),
            "lr": assignment.lr,
            "weight_decay": assignment.weight_decay,
        }
        for assignment in assign_parameters(model, config.optim)
    ]


def _memory_bytes(groups: list[dict[str, Any]], config: Config) -> int:
    total = 0
    for group in groups:
        bytes_per_parameter = WEIGHT_AND_GRADIENT_BYTES + OPTIMIZERS[group["optimizer"]].state_bytes
        if config.optim.average:
            bytes_per_parameter += AVERAGE_BYTES
        total += group["parameters"] * bytes_per_parameter
    return 2 * total if config.train.precision == "fp64" else total


def expected_vocabulary(builder: JobBuilder) -> Vocabulary:
    """The vocabulary that preparing the data would give, or a guess if the tokenizer has yet to be trained."""
    data = builder.config.data
    if builder.origin and not data.codec:
        return builder.origin.blueprint.vocabulary

    if data.codec or not data.vocab_size or data.tokenizer == "byte":
        tokenizer = prepare.tokenizer_for(data)
        if tokenizer:
            return tokenizer.vocabulary

    if data.tokenizer == "bpe":
        return Vocabulary(size=data.bpe_size, end_id=data.bpe_size - 1)
    vocab_size = data.vocab_size or GUESSED_CHAR_VOCAB_SIZE
    return Vocabulary(size=vocab_size, end_id=vocab_size - 1, is_text=data.is_text)
