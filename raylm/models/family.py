"""The contract between a model and the training loop. The defaults make a causal language model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raylm.errors import Diverged
from raylm.models.sampling import choose
from raylm.ops import wide
from raylm.ops.cross_entropy import IGNORED, chunk_tokens, cross_entropy
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary

Sums = dict[str, Tensor]  # Added up over micro-batches and workers; divided once, afterwards.
State = dict[str, Tensor]  # What rows carry from update to update. Each tensor's first dimension is the row.


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [rows, length]
    targets: Tensor  # [rows, length]; IGNORED where there is none.
    position: int = 0  # Of the first column in its row, where a row makes several updates.

    @classmethod
    def of_next_tokens(cls, rows: Sequence[np.ndarray], padding: int) -> Batch:
        tokens = np.full((len(rows), max(map(len, rows))), IGNORED, np.int64)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        inputs = np.where(tokens[:, :-1] == IGNORED, padding, tokens[:, :-1])
        return cls(torch.from_numpy(inputs), torch.from_numpy(tokens[:, 1:].copy()))

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        return replace(self, inputs=change(self.inputs), targets=change(self.targets))


class Outcome(NamedTuple):
    objective: Tensor  # A sum over the targets. The loop divides by their count in the whole update.
    sums: Sums  # Without gradients. "loss" is what is logged, again as a sum over the targets.
    state: State


class Group(NamedTuple):
    """Parameters that the optimizer treats alike."""

    name: str
    parameters: list[nn.Parameter]
    lr_scale: float = 1.0
    decay_scale: float = 1.0


@dataclass
class Cache:
    """What decoding remembers of the first `length` positions, for each layer."""

    length: int = 0
    layers: dict[int, State] = field(default_factory=lambda: defaultdict(dict))


def _call(module: Callable[..., Any], *inputs: Any) -> Any:
    return module(*inputs)


class Family(nn.Module):
    """A language model, with how it is trained, scored and sampled. Only `features` has to be written."""

    is_causal: ClassVar[bool] = True  # Its loss is a likelihood, so perplexity and bits per byte mean something.
    sampling: ClassVar[Sampling] = Sampling()

    def __init__(self, settings: Any, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__()
        self.settings = settings
        self.vocabulary = vocabulary
        self.seq_len = seq_len
        self.context: int | None = seq_len  # The most positions in one pass; None for no limit.
        self.recompute = False
        self.compiled: Callable[..., Any] | None = None

    # The network.

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """[rows, length, ...]. A family that uses the cache adds the new positions to `cache.length`."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """Position by position. It is apart from `features` so that the wide result can be had in chunks."""
        return features

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        return self.logits(self.features(ids, cache))

    def run(self, block: Callable[..., Any], *inputs: Any) -> Any:
        """Call a block, in training with the compilation and recomputation that the run asks for."""
        if not self.training:
            return block(*inputs)
        call = self.compiled or _call
        return checkpoint(call, block, *inputs, use_reentrant=False) if self.recompute else call(block, *inputs)

    def accelerate(self, compile: bool, recompute: bool) -> None:
        """The blocks themselves are left as they are, so their weights keep their names."""
        self.recompute = recompute
        self.compiled = torch.compile(_call) if compile else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def flops_per_token(self) -> float:
        """Of the matrix products in training, forward and backward, without recomputation."""
        return 6.0 * sum(module.weight.numel() for module in self.modules() if isinstance(module, nn.Linear))

    # Training.

    def parameter_groups(self) -> list[Group]:
        """By default, weight decay is for the matrices of linear maps."""
        tables = {module.weight for module in self.modules() if isinstance(module, nn.Embedding)}
        matrices = [p for p in self.parameters() if p.ndim > 1 and p not in tables]
        rest = [p for p in self.parameters() if p.ndim <= 1 or p in tables]
        return [Group("decayed", matrices), Group("undecayed", rest, decay_scale=0.0)]

    def hidden_matrices(self) -> list[Tensor]:
        """What Muon trains: by default every linear map but the one into the vocabulary, which comes last."""
        linear = [module.weight for module in self.modules() if isinstance(module, nn.Linear)]
        return linear[:-1] if linear and len(linear[-1]) >= self.vocabulary.size else linear

    def input_tables(self) -> list[Tensor]:
        """What `optim.embedding_lr_scale` is for."""
        outputs = {module.weight for module in self.modules() if isinstance(module, nn.Linear)}
        return [m.weight for m in self.modules() if isinstance(m, nn.Embedding) and m.weight not in outputs]

    def begin_step(self, step: int) -> bool:
        """Set which parameters train in this step, and say whether that changed."""
        return False

    def updates(self, rows: Sequence[np.ndarray], random: np.random.Generator) -> list[Batch]:
        """A step's rows as one batch for each update. All workers get the same rows and the same generator."""
        return [Batch.of_next_tokens(rows, self.vocabulary.end_id)]

    def initial_state(self, rows: int) -> State:
        """What each place in the batch carries from step to step, at the start of a run."""
        return {}

    def objective(self, batch: Batch, state: State) -> Outcome:
        """`state` is what the last update returned, or at a step's start only its entries of `initial_state`."""
        loss = cross_entropy(self(batch.inputs), batch.targets)
        return Outcome(loss, {"loss": loss.detach()}, state)

    def after_update(self, sums: Sums) -> None:
        """Whatever learns without a gradient, from the sums of all workers."""

    def after_step(self, state: State) -> None:
        """The carried state of the whole batch."""

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        """Further figures for the log, from a step's sums. "targets" is their count."""
        return {}

    # Evaluation and sampling. Neither may change anything.

    def evaluate(self, rows: Sequence[np.ndarray], numbers: Sequence[int], unigram: Tensor) -> Sums:
        """Sums for held-out rows. `numbers` are their places in the split; `unigram` holds log-probabilities."""
        batch = Batch.of_next_tokens(rows, self.vocabulary.end_id).map(lambda tensor: tensor.to(self.device))
        scored = batch.targets != IGNORED
        return self.score(self.features(batch.inputs)[scored], batch.targets[scored], unigram)

    def score(self, features: Tensor, targets: Tensor, unigram: Tensor) -> Sums:
        loss, correct = unigram.new_zeros(()), unigram.new_zeros(())
        for logits, wanted in self.logits_in_chunks(features, targets):
            loss += cross_entropy(logits, wanted)
            correct += (logits.gather(1, wanted[:, None])[:, 0] >= logits.amax(1)).sum()
        count = unigram.new_tensor(len(targets))
        return {"loss": loss, "correct": correct, "unigram_loss": -unigram[targets].sum(), "targets": count}

    def logits_in_chunks(self, features: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        size = chunk_tokens(self.vocabulary.size, features.device)
        for part, wanted in zip(features.split(size), targets.split(size), strict=True):
            yield wide(self.logits(part)), wanted

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """Must hold "loss", by which the best weights are chosen."""
        count = float(sums["targets"])
        loss = float(sums["loss"]) / count
        return {
            "loss": loss,
            "unigram_loss": float(sums["unigram_loss"]) / count,
            "perplexity": math.exp(min(loss, 700)),
            "accuracy": float(sums["correct"]) / count,
            "targets": round(count),
        }

    def never_sampled(self, width: int) -> list[int]:
        """Of `width` output ids, those that no text holds: padding, markers and the unknown token."""
        unknown = self.vocabulary.unknown_id
        return [*range(self.vocabulary.size, width), *([] if unknown in (None, self.vocabulary.end_id) else [unknown])]

    def generate(self, prompt: list[int], sampling: Sampling, suffix: list[int] | None = None) -> list[int]:
        """The new ids. Only a family that fills gaps is given a suffix."""
        random = torch.Generator().manual_seed(sampling.seed)
        ids = list(prompt) or [self.vocabulary.end_id]  # What follows an end id is a new document.
        given, start, cache = len(ids), 0, Cache()
        while len(ids) - given < sampling.max_tokens:
            if self.context and len(ids) - start > self.context:  # All positions shift, so the cache is void.
                start, cache = len(ids) - self.context, Cache()
            fresh = torch.tensor([ids[start + cache.length :]], device=self.device)
            logits = wide(self.logits(self.features(fresh, cache)[0, -1])).cpu()
            if logits.isnan().any():
                raise Diverged("The model's output is not a number, so nothing can be sampled. It has diverged.")
            logits[self.never_sampled(len(logits))] = -math.inf
            token = int(choose(logits[None], sampling, random, seen=ids))
            if token == self.vocabulary.end_id and sampling.stop_at_end:
                break
            ids.append(token)
        return ids[given:]
