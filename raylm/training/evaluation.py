"""Scoring held-out rows and writing samples. Neither changes anything that training depends on."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from raylm.data.dataset import Dataset
from raylm.data.loader import BatchLoader
from raylm.data.rows import Rows
from raylm.data.tokenizer import Tokenizer
from raylm.models.family import Family, Sums
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup, add_sums

SAMPLE_TOKENS = 40
SAMPLE_TEMPERATURE = 0.9


@contextmanager
def inference(model: Family, precision: str) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), hardware.autocast(model.device, precision):
            yield
    finally:
        model.train(was_training)


def evaluate(
    model: Family,
    feed: BatchLoader,
    split: str,
    process_group: ProcessGroup,
    precision: str,
    most_rows: int | None = None,
) -> dict[str, float]:
    """The family's metrics on a split, and for a mixture each source's loss. Empty if there is no such split."""
    own = evaluate_on_this_rank(model, feed, split, process_group, precision, most_rows)
    return metrics_from_sums(
        model, feed.dataset, split, {source: process_group.all_reduce_sums(sums) for source, sums in own.items()}
    )


def evaluate_on_this_rank(
    model: Family,
    feed: BatchLoader,
    split: str,
    process_group: ProcessGroup,
    precision: str,
    most_rows: int | None = None,
    track: Callable[[list[slice]], Iterable[slice]] = iter,
) -> dict[str, Sums]:
    """This worker's share, by source. `track` may show the way through its micro-batches."""
    train = feed.config.train
    size = train.micro_batch_size or -(-train.batch_size // process_group.world_size)
    counts = torch.from_numpy(feed.unigram_counts).to(process_group.device, torch.float64) + 1
    unigram = (counts / counts.sum()).log()

    def sums_of(rows: Rows) -> Sums:
        count = min(len(rows), most_rows or len(rows))
        sums: Sums = {}
        shares = process_group.split_batch(count, size)
        for share in track(shares or [slice(0, 1)]):  # A worker without rows still needs sums of the right shape.
            numbers = [index * len(rows) // count for index in range(share.start, share.stop)]
            add_sums(sums, model.evaluate([rows[number] for number in numbers], numbers, unigram))
        return sums if shares else {key: torch.zeros_like(value) for key, value in sums.items()}

    with inference(model, precision):
        return {name: sums_of(rows) for name, rows in feed.held_out(split).items()}


def metrics_from_sums(model: Family, dataset: Dataset, split: str, by_source: dict[str, Sums]) -> dict[str, float]:
    if not by_source:
        return {}
    total: Sums = {}
    for sums in by_source.values():
        add_sums(total, sums)
    metrics, stored = model.evaluation_metrics(total), dataset.totals(split)
    if model.is_causal and stored["bytes"]:
        metrics["bits_per_byte"] = metrics["loss"] / math.log(2) * stored["tokens"] / stored["bytes"]
    return metrics | {
        f"{name}/loss": model.evaluation_metrics(sums)["loss"] for name, sums in by_source.items() if name
    }


def sample(model: Family, tokenizer: Tokenizer, prompt: str, precision: str) -> str:
    """The prompt and its continuation. Words mean nothing to a model of ready ids, which starts from none."""
    ids = tokenizer.encode_plainly(prompt).tolist() if tokenizer.vocabulary.is_text else []
    ids = [id for id in ids if id != tokenizer.vocabulary.unknown_id]
    sampling = model.sampling.model_copy(update={"max_tokens": SAMPLE_TOKENS, "temperature": SAMPLE_TEMPERATURE})
    with inference(model, precision):
        return tokenizer.decode(ids + model.generate(ids, sampling))
