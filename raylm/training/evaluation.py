"""Scoring held-out sequences and writing samples. Neither changes any state that training depends on.

Each rank scores its part of the sequences and returns sums. The sums are added over the ranks and divided once, so
the result does not depend on the world size.

An evaluation of part of a split estimates that of the whole. So each source of a mixture counts by its size in the
split, however many of its sequences were scored.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from raylm.data.dataset import Dataset
from raylm.data.example_encoding import chat_prompt_ids, end_of_turn_id
from raylm.data.loader import BatchLoader
from raylm.data.messages import Message
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.family import Family, Sums
from raylm.models.rows import is_prompted, scored_targets, target_mask
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup, add_sums

# Samples written during training are short and slightly sharpened, so that they are quick to make and to read.
SAMPLE_TOKENS = 40
SAMPLE_TEMPERATURE = 0.9

# A source of which only a part is scored has this entry beside the family's sums. It holds the part's fraction of the
# source, its number of targets, and their bytes of text.
PART_KEY = "raylm/part"


@contextmanager
def inference(model: Family, precision: str) -> Iterator[None]:
    """A block without dropout or gradients, in the training precision."""
    was_training = model.training
    model.eval()
    try:
        # Autocast's cache would hold a half-precision copy of the whole model, even of one that is sharded.
        with torch.no_grad(), hardware.without_tf32(), hardware.autocast(model.device, precision, cache_weights=False):
            yield
    finally:
        model.train(was_training)


def evaluate(
    model: Family,
    loader: BatchLoader,
    split: str,
    process_group: ProcessGroup,
    precision: str,
    max_sequences: int | None = None,
    *,
    in_lockstep: bool = False,
) -> dict[str, float]:
    """The family's metrics on a split, or nothing if the split does not exist. All ranks must call this."""
    local_sums = evaluate_on_this_rank(
        model, loader, split, process_group, precision, max_sequences, in_lockstep=in_lockstep
    )
    by_source = {source: process_group.all_reduce_sums(sums) for source, sums in local_sums.items()}
    return metrics_from_sums(model, loader.dataset, split, by_source)


def evaluate_on_this_rank(
    model: Family,
    loader: BatchLoader,
    split: str,
    process_group: ProcessGroup,
    precision: str,
    max_sequences: int | None = None,
    track: Callable[[list[slice]], Iterable[slice]] = iter,
    *,
    in_lockstep: bool = False,
) -> dict[str, Sums]:
    """This rank's sums for each source of the data.

    With `max_sequences`, that many sequences of each source are scored, evenly spaced over the split. `track` may
    wrap the list of micro-batches in a progress bar. With `in_lockstep`, every rank makes the same number of passes.
    """
    settings = loader.config.train
    micro_batch_size = process_group.micro_batch_size(settings.batch_size, settings.micro_batch_size)
    unigram = unigram_log_probabilities(loader, process_group.device)

    by_source = {}
    with inference(model, precision):
        for source, sequences in loader.held_out(split).items():
            count = min(len(sequences), max_sequences or len(sequences))
            micro_batches = process_group.split_batch(count, micro_batch_size)
            sums: Sums = {}
            # A rank without work scores one sequence anyway, to learn the keys and shapes that the all-reduce needs.
            passes = process_group.most_micro_batches(count, micro_batch_size) if in_lockstep else 1
            padding = [slice(0, 1)] * (passes - len(micro_batches))
            for position, part in enumerate(track(micro_batches + padding)):
                indices = [number * len(sequences) // count for number in range(part.start, part.stop)]
                batch = [sequences[index] for index in indices]
                scored = model.evaluate(batch, indices, unigram)
                _check_prompts_are_not_scored(model, batch, scored)
                # The manifest's totals include the prompts, and have no bytes for speech.
                if count < len(sequences) or is_prompted(batch[0]) or model.vocabulary.codec:
                    scored = scored | {PART_KEY: _measure_part(batch, loader, sequences.positions)}
                if position >= len(micro_batches):
                    scored = {key: torch.zeros_like(value) for key, value in scored.items()}
                add_sums(sums, scored)
            by_source[source] = sums
    return by_source


def _check_prompts_are_not_scored(model: Family, batch: list[np.ndarray], sums: Sums) -> None:
    if not is_prompted(batch[0]) or "targets" not in sums:
        return
    if float(sums["targets"]) > sum(len(scored_targets(sequence)) for sequence in batch):
        raise UserError(
            f"model.family={model.settings.family} scores the prompts too. Have its `evaluate` make the targets with "
            "`Batch.of_next_tokens` from the rows as they are given, or with `raylm.models.rows.target_mask`."
        )


def _measure_part(batch: list[np.ndarray], loader: BatchLoader, source_positions: int) -> torch.Tensor:
    # A piece has no token that is only read, unless it has a prompt.
    is_all_scored = loader.layout == "pieces" and not is_prompted(batch[0])
    targets = np.concatenate(batch if is_all_scored else [scored_targets(sequence) for sequence in batch])
    codec = loader.dataset.vocabulary.codec
    if codec:
        text_bytes = codec.stream_bytes(int((targets < codec.size).sum()))
    else:
        text_bytes = loader.dataset.tokenizer.byte_lengths[targets].sum()
    return torch.tensor([loader.tokens_in(batch) / source_positions, len(targets), text_bytes], dtype=torch.float64)


def unigram_log_probabilities(loader: BatchLoader, device: torch.device) -> torch.Tensor:
    """The baseline that ignores context: the training split's token frequencies, with add-one smoothing."""
    counts = torch.from_numpy(loader.unigram_counts).to(device, torch.float64) + 1
    return (counts / counts.sum()).log()


def metrics_from_sums(model: Family, dataset: Dataset, split: str, by_source: dict[str, Sums]) -> dict[str, float]:
    """Turn the sums of all ranks into metrics. A mixture also gets the loss of each source."""
    if not by_source:
        return {}
    scored: Sums = {}
    whole: Sums = {}  # The estimate for the whole split.
    tokens = 0.0
    text_bytes = 0.0
    for source, sums in by_source.items():
        size = dataset.totals(split, source)
        part = sums[PART_KEY].tolist() if PART_KEY in sums else (1.0, size["tokens"], size["bytes"])
        fraction, part_tokens, part_bytes = part
        add_sums(scored, sums)
        add_sums(whole, {key: value / fraction for key, value in sums.items()})
        tokens += part_tokens / fraction
        text_bytes += part_bytes / fraction

    metrics = model.evaluation_metrics(scored)
    if len(by_source) > 1:
        # A count of targets says how many were scored, so it is not estimated.
        metrics |= {key: value for key, value in model.evaluation_metrics(whole).items() if not key.endswith("targets")}
    if "loss_bound" in metrics:
        metrics["is_bound"] = True
    if text_bytes and (model.is_causal or "loss_bound" in metrics):
        metrics["bits_per_byte"] = bits_per_byte(metrics.get("loss_bound", metrics["loss"]), tokens, text_bytes)
    lost_fraction = dataset.lost_fraction(split)
    if lost_fraction:
        metrics["lost_fraction"] = lost_fraction
    for source, sums in by_source.items():
        if source:  # A corpus that is not a mixture is one source without a name.
            metrics[f"{source}/loss"] = model.evaluation_metrics(sums)["loss"]
    return metrics


def bits_per_byte(loss: float, tokens: float, text_bytes: float) -> float:
    """Convert a loss in nats per token to bits per byte of UTF-8 text.

    The loss per token depends on the tokenizer, since longer tokens are harder to predict. Bits per byte do not, so
    they compare models with different tokenizers. End-of-document tokens add to the loss but have no bytes.

    Speech has no text to count. Its bytes are those of the codec's stream, so its figures compare within one codec.
    """
    return loss / math.log(2) * tokens / text_bytes


def sample(model: Family, tokenizer: Tokenizer, loader: BatchLoader, precision: str) -> str:
    """The prompt and its continuation. A model of pre-tokenized data cannot read text, so it gets no prompt.

    A model that is trained on chats gets the prompt as the user's message, and writes one turn. On a corpus of
    examples, the default prompt is that of the first held-out one.
    """
    vocabulary = tokenizer.vocabulary
    settings = loader.config.train
    has_only_examples = loader.dataset.has_only_examples
    start_id = model.settings.document_start_id()

    start: list[int] = []  # An example and a chat template have any start token already.
    if has_only_examples and not settings.has_own_sample_prompt:
        example = loader.first_example()
        first_target = int(target_mask(example).argmax())
        token_ids = example[:first_target].tolist()
    elif tokenizer.chat_template:
        token_ids = chat_prompt_ids([Message("user", settings.sample_prompt)], tokenizer)
    else:
        start = [] if start_id is None else [start_id]
        token_ids = tokenizer.encode_plainly(settings.sample_prompt).tolist() if vocabulary.is_text else []

    stop_id: int | None
    if tokenizer.chat_template:
        stop_id = end_of_turn_id(tokenizer)
    else:
        stop_id = vocabulary.end_id if model.sampling.stop_at_end or has_only_examples else None

    if vocabulary.unknown_id != vocabulary.end_id:
        token_ids = [token_id for token_id in token_ids if token_id != vocabulary.unknown_id]
    # A sharded model samples on all ranks at once. Never stopping early keeps them in step, even if they round apart.
    options = {"max_tokens": SAMPLE_TOKENS, "temperature": SAMPLE_TEMPERATURE, "stop_at_end": False}
    with inference(model, precision):
        generated = model.generate(start + token_ids, model.sampling.model_copy(update=options))
    if stop_id is not None and stop_id in generated:
        generated = generated[: generated.index(stop_id)]
    return tokenizer.decode(token_ids + generated)
