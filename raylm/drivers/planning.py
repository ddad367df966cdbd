"""What a run would take, found without training or allocating anything."""

from dataclasses import dataclass
from typing import Any

from raylm.data.build import prepare
from raylm.data.loader import BatchLoader
from raylm.drivers.jobs import JobBuilder
from raylm.settings.config import Config
from raylm.terminal import plural, size
from raylm.training.optimizers import assign_parameters
from raylm.vocabulary import Vocabulary

_OPTIMIZER_BYTES = {"adamw": 8, "adamw8bit": 2, "muon": 4, "sgd": 4}  # For each float32 parameter.


@dataclass(frozen=True)
class Plan:
    """A run's size. What depends on data that is not yet prepared is None."""

    parameters: int
    vocab_size: int
    flops_per_token: float
    memory_bytes: int  # Weights, gradients and optimizer state on each worker, without activations.
    tokens_per_step: float
    steps: int | None
    tokens: float | None
    epochs: dict[str, float] | None
    groups: list[dict[str, Any]]

    def facts(self) -> dict[str, str]:
        later = "known after `raylm prepare`"
        epochs = ", ".join(f"{n:.3g}{f' of {name}' if name else ''}" for name, n in (self.epochs or {}).items())
        total = f", {self.flops_per_token * self.tokens:.2e} in all" if self.tokens else ""
        return {
            "Parameters": f"{self.parameters:,}",
            "Vocabulary": f"{self.vocab_size:,} ids" + ("" if self.epochs else ", before the data is prepared"),
            "Steps": f"{plural(self.steps, 'step')} of {self.tokens_per_step:,.0f} tokens" if self.steps else later,
            "Tokens": f"{self.tokens:,.0f}" if self.tokens else later,
            "Epochs": epochs or later,
            "FLOPs": f"{self.flops_per_token:.3g} a token{total}",
            "Memory": f"{size(self.memory_bytes)} a worker for weights, gradients and optimizer, plus activations",
        }


def plan(config: Config) -> Plan:
    draft = JobBuilder.of(config)
    config, train = draft.config, draft.config.train
    dataset = prepare.find_prepared(config.data, draft.tokenizer) if config.data.sources() else None
    model = draft.blueprint(dataset.vocabulary if dataset else _expected_vocabulary(draft)).build(device="meta")
    steps, epochs, per_row = train.steps, None, float(config.data.seq_len)
    if dataset and dataset.place.is_local:
        feed = BatchLoader(dataset, config)
        steps, epochs, per_row = feed.steps, feed.epochs(feed.steps), feed.tokens_per_row
    elif dataset:  # Its shards would have to be fetched; the manifest gives an estimate.
        rows = max(1, dataset.totals("train")["tokens"] // (config.data.stride or config.data.seq_len))
        steps = train.step_count(rows, per_row)
        epochs = {"": steps * train.batch_size / rows}
    if train.tokens and not steps:
        steps = train.step_count(0, per_row)
    groups: list[dict[str, Any]] = [
        {
            "group": it.name,
            "optimizer": it.optimizer,
            "parameters": sum(parameter.numel() for parameter in it.parameters),
            "lr": it.lr,
            "weight_decay": it.weight_decay,
        }
        for it in assign_parameters(model, config.optim)
    ]
    memory = sum(group["parameters"] * (8 + _OPTIMIZER_BYTES[group["optimizer"]]) for group in groups)
    return Plan(
        parameters=model.parameter_count(),
        vocab_size=model.vocabulary.size,
        flops_per_token=model.flops_per_token(),
        memory_bytes=memory * (2 if train.precision == "fp64" else 1),
        tokens_per_step=per_row * train.batch_size,
        steps=steps,
        tokens=steps and steps * per_row * train.batch_size,
        epochs=epochs,
        groups=groups,
    )


def _expected_vocabulary(draft: JobBuilder) -> Vocabulary:
    data = draft.config.data
    if draft.origin:
        return draft.origin.blueprint.vocabulary
    if (not data.vocab_size or data.tokenizer == "byte") and (known := prepare.tokenizer_for(data)):
        return known.vocabulary
    size = data.bpe_size if data.tokenizer == "bpe" else data.vocab_size or 100  # Or an English alphabet.
    return Vocabulary(size, size - 1, is_text=data.tokenizer != "none")
