"""`Family`, the interface between a model and the rest of raylm. Its defaults make a causal language model.

A subclass has to write only `features`. To be compiled and recomputed, it calls its blocks through `run`. It may
override any other method, and training calls them in this order:

    at the start    accelerate, parameter_groups (with hidden_matrices and input_tables), initial_state
    for each step   updates, begin_step
                    for each update: separate_sequences and objective on each micro-batch, the optimizer, after_update
                    after_step, training_metrics
    to evaluate     evaluate on each micro-batch, evaluation_metrics
    to score tasks  score_requests
    to sample       generate

A step consumes one batch of sequences. It makes one optimizer update, unless `updates` splits it into several.
Arguments named `rows` hold sequences, each a one-dimensional array of token ids. Their lengths may differ.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raylm.errors import Diverged as Diverged  # Users' stored families may import it from here.
from raylm.models.generation import sample_continuations
from raylm.models.likelihood import Request, Scores, score_plain, score_sharing_contexts
from raylm.models.structures import Batch, Cache, Group, Outcome, State, Sums
from raylm.ops import upcast
from raylm.ops.compiling import compile_function
from raylm.ops.cross_entropy import IGNORED, cross_entropy, tokens_per_chunk
from raylm.ops.dispatch import use_fast_path
from raylm.settings.families import OwnSettings
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary

# A multiply-add is 2 FLOPs, and the backward pass costs twice as much as the forward pass.
TRAINING_FLOPS_PER_MULTIPLY_ADD = 6.0
MAX_LOG_PERPLEXITY = 700  # math.exp overflows just above 709.


def _call_block(block: Callable[..., Any], *inputs: Any) -> Any:
    return block(*inputs)


class Family(nn.Module):
    """A language model, together with how it is trained, evaluated and sampled.

    Attributes:
        is_causal: Whether the loss is the negative log-likelihood of the text. A family that sets this to False
            is one that can fill gaps, and `generate` may be given a suffix.
        is_bound: Whether `score_requests` gives only a lower bound on the log-probability. A family that is not causal
            needs this to be scored on tasks, and the metric "loss_bound" to have bits per byte.
        sampling: The default settings of generation.
        settings: The `model` section of the run's settings. Each `model.KEY` is an attribute of it.
        vocabulary: The number of token ids, and which ids are special.
        seq_len: The length of the training sequences.
        context: The most positions that the model can see at once, or None for no limit. It starts as `seq_len`.
        stop_ids: The ids that end a document in generation: the end id, and any others that a published model has.
        cache_is_batch_first: Whether all that the cache holds is tensors in `cache.layers` whose first dimension is the
            batch, and `features` can take several tokens after cached ones. raylm may then copy and drop the cache's
            rows, which is faster. It is False for a user's family, even a subclass of a built-in one, unless that
            sets it.
        recompute: Whether activation checkpointing is on. `accelerate` sets it.
        compiled: The compiled function through which `run` calls blocks, or None. `accelerate` sets it.
    """

    is_causal: ClassVar[bool] = True
    is_bound: ClassVar[bool] = False
    sampling: ClassVar[Sampling] = Sampling()
    cache_is_batch_first: bool = False

    def __init__(self, settings: Any, vocabulary: Vocabulary, seq_len: int) -> None:
        """A subclass takes the same arguments, calls this first, and then creates and initialises its modules.

        raylm seeds PyTorch before the call, and moves the model to its device afterwards. It also builds models on the
        "meta" device to count their parameters, so a constructor must not read the values of its tensors.
        """
        super().__init__()
        self.settings = settings
        self.vocabulary = vocabulary
        self.seq_len = seq_len
        self.context: int | None = seq_len
        self.stop_ids = {vocabulary.end_id}
        if type(self).__module__.startswith("raylm.") and not isinstance(settings, OwnSettings):
            self.cache_is_batch_first = True
        self.recompute = False
        self.compiled: Callable[..., Any] | None = None

    # The network.

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Map token ids [batch, length] to the final hidden states [batch, length, width], which `logits` takes.

        In generation, `cache` covers the first `cache.length` positions and `ids` holds only the later ones. To use the
        cache, keep tensors in `cache.layers[index]` and add the number of new positions to `cache.length`; see
        `advance_cache` and `append_to_cache` in `raylm.models.layers`. A family may also ignore the cache. Its length
        then stays 0, so every call gets the whole context.
        """
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """Map features [..., width] to logits [..., at least vocabulary.scored_size], each position alone.

        This is separate from `features` so that the large logits can be computed in chunks, or for the last position
        only. By default, the features are the logits.
        """
        return features

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Return the logits of every position."""
        return self.logits(self.features(ids, cache))

    def run(self, block: Callable[..., Any], *inputs: Any) -> Any:
        """Return `block(*inputs)`. In training, apply compilation and activation checkpointing if they are on.

        Call each block through this method, or `train.compile` and `train.recompute` will not affect it. Activation
        checkpointing runs a block twice, so a block should have no side effects in training.
        """
        if not self.training:
            return block(*inputs)
        call = self.compiled or _call_block
        if self.recompute:
            return checkpoint(call, block, *inputs, use_reentrant=False)
        return call(block, *inputs)

    def accelerate(self, compile: bool, recompute: bool) -> None:
        """Turn compilation and activation checkpointing on or off for the blocks that go through `run`.

        The blocks themselves are not wrapped, so their parameters keep their names in checkpoints.
        """
        self.recompute = recompute
        self.compiled = None
        if compile:
            with_onednn = use_fast_path("onednn", torch.empty(0, device=self.device))
            self.compiled = compile_function(_call_block, with_onednn=with_onednn)

    @property
    def device(self) -> torch.device:
        """The device that holds the parameters."""
        return next(self.parameters()).device

    def parameter_count(self) -> int:
        """Count the parameters, including frozen ones. Tied weights count once."""
        return sum(parameter.numel() for parameter in self.parameters())

    def flops_per_token(self) -> float:
        """Estimate the FLOPs that training spends on one token, from which MFU and a run's total are computed.

        Count the matrix products of the forward and backward passes, but not their repetition by activation
        checkpointing. A user's family need not write this, since `raylm.models.tracing` then counts what it runs. An
        override may build on this method, which counts each `nn.Linear` once and nothing else.
        """
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * sum(weight.numel() for weight in _weights_of(self, nn.Linear))

    # Training.

    def parameter_groups(self) -> list[Group]:
        """Divide the parameters into groups for the optimizer. Each parameter belongs in exactly one.

        By default, weight decay applies to matrices, but not to embedding tables, biases or norm weights.
        """
        embeddings = set(_weights_of(self, nn.Embedding))
        decayed = []
        undecayed = []
        for parameter in self.parameters():
            if parameter.ndim > 1 and parameter not in embeddings:
                decayed.append(parameter)
            else:
                undecayed.append(parameter)
        return [Group("decayed", decayed), Group("undecayed", undecayed, decay_scale=0.0)]

    def hidden_matrices(self) -> list[Tensor]:
        """Return the matrices that Muon trains when `optim.name` is "muon". AdamW trains all other parameters.

        This method returns the weight of every `nn.Linear` but the output head. The last one is taken to be the head if
        it has an output for every token id. For a user's family that has no override, `raylm.models.matrix_use` finds
        the matrices instead.
        """
        weights = _weights_of(self, nn.Linear)
        ends_with_head = bool(weights) and len(weights[-1]) >= self.vocabulary.scored_size
        return weights[:-1] if ends_with_head else weights

    def input_tables(self) -> list[Tensor]:
        """Return the embedding tables whose learning rate `optim.embedding_lr_scale` multiplies.

        The default is the weight of every `nn.Embedding` that is not tied to an `nn.Linear`.
        """
        linear_weights = set(_weights_of(self, nn.Linear))
        return [weight for weight in _weights_of(self, nn.Embedding) if weight not in linear_weights]

    def begin_step(self, step: int) -> bool:
        """Freeze or unfreeze parameters for this step, and return True if the set of trainable ones changed.

        Steps count from 0. The choice must depend on `step` alone, because a resumed run starts at any step. After a
        change, raylm rebuilds its data-parallel wrapper.
        """
        return False

    def updates(self, rows: Sequence[np.ndarray], random: np.random.Generator) -> list[Batch]:
        """Turn a step's sequences into one `Batch` on the CPU for each optimizer update.

        Every rank calls this with all of the step's sequences and an identically seeded generator, and then takes its
        own part of each batch. So keep the sequences in order, and draw any noise from `random` only. The default is
        one update that predicts each next token.
        """
        return [Batch.of_next_tokens(rows, self.vocabulary.end_id)]

    def initial_state(self, rows: int) -> State:
        """Return the state at the start of a run, for a batch of `rows` sequences.

        Its entries are those that each index of the batch carries from step to step, and checkpoints store them.
        Make them on `self.device`. The default is no state.
        """
        return {}

    def separate_sequences(self, seeds: np.ndarray) -> None:
        """Make the next `objective` treat each sequence alone, so that the micro-batches do not change the result.

        `seeds` [batch] has a seed for each sequence of the micro-batch, from which to compute noise such as dropout's;
        see `raylm.models.dropout`. If a family still draws from torch's random state or mixes its sequences, raylm
        finds that out, fixes the size of its micro-batches, and does not call this.
        """

    def objective(self, batch: Batch, state: State) -> Outcome:
        """Run the forward pass on one micro-batch, and return what to minimise as a sum over its targets.

        `batch` is already on the model's device, and autocast is on if the run uses mixed precision. `state` is what
        the step's previous update returned for these sequences, detached. In a step's first update, it has only the
        entries that `initial_state` names. The default objective is the cross-entropy.
        """
        loss = cross_entropy(self(batch.inputs), batch.targets)
        return Outcome(objective=loss, sums={"loss": loss.detach()}, state=state)

    def after_update(self, sums: Sums) -> None:
        """Adjust whatever learns without a gradient. This follows each optimizer update that was not skipped.

        `sums` are those of `objective`, added up over the update's micro-batches on all ranks. They are in float64 and
        on the CPU, wherever the model is.
        """

    def after_step(self, state: State) -> None:
        """Receive the state that the whole batch carries into the next step. It is the same on every rank."""

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        """Return extra metrics for the log.

        `sums` are those of `objective`, added up over the whole step, plus "targets", the number of targets.
        """
        return {}

    # Evaluation and sampling. These run in evaluation mode without gradients, and must not change the model.

    def evaluate(self, rows: Sequence[np.ndarray], numbers: Sequence[int], unigram: Tensor) -> Sums:
        """Score a micro-batch of held-out sequences, and return the sums that `evaluation_metrics` needs.

        `numbers` are the sequences' indices in their split. Seed any noise with them, so that the result does not
        depend on the batching. `unigram` holds each token id's log-probability by its frequency in the training data.
        """
        batch = Batch.of_next_tokens(rows, self.vocabulary.end_id).map(lambda tensor: tensor.to(self.device))
        is_scored = batch.targets != IGNORED
        features = self.features(batch.inputs)
        return self.score(features[is_scored], batch.targets[is_scored], unigram)

    def score(self, features: Tensor, targets: Tensor, unigram: Tensor) -> Sums:
        """Return the default evaluation's sums for features [tokens, width] and targets [tokens], none IGNORED."""
        loss = unigram.new_zeros(())
        correct = unigram.new_zeros(())
        for logits, chunk_targets in self.logits_in_chunks(features, targets):
            loss += cross_entropy(logits, chunk_targets)
            correct += (target_ranks(logits, chunk_targets) == 1).sum()

        return {
            "loss": loss,
            "correct": correct,
            "unigram_loss": -unigram[targets].sum(),
            "targets": unigram.new_tensor(len(targets)),
        }

    def logits_in_chunks(self, features: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield logits, in at least float32, with their targets, for few enough tokens at a time to bound memory."""
        chunk_size = tokens_per_chunk(self.vocabulary.size, features.device)
        for chunk_features, chunk_targets in zip(features.split(chunk_size), targets.split(chunk_size), strict=True):
            yield upcast(self.logits(chunk_features)), chunk_targets

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """Turn the sums of `evaluate`, added up over all micro-batches and ranks, into metrics.

        The result must include "loss". The weights with the lowest validation loss are kept as the best.
        """
        targets = float(sums["targets"])
        loss = float(sums["loss"]) / targets
        return {
            "loss": loss,
            "unigram_loss": float(sums["unigram_loss"]) / targets,
            "perplexity": math.exp(min(loss, MAX_LOG_PERPLEXITY)),
            "accuracy": float(sums["correct"]) / targets,
            "targets": round(targets),
        }

    @property
    def longest_continuation(self) -> int | None:
        """The most tokens that `score_requests` can score after one context, or None for no limit."""
        return self.context

    def score_requests(self, requests: Sequence[Request], before_pass: Callable[[], object]) -> Scores:
        """Yield `(index, (log-probability, is_greedy))` for each pair of a context's and a continuation's token ids.

        Any order will do. A context may be empty or too long, but a continuation is neither. Call `before_pass` before
        each call of `features`, which keeps the ranks of a sharded model in step.
        """
        score = score_sharing_contexts if self.cache_is_batch_first else score_plain
        return score(self, requests, before_pass)

    def never_sampled(self, width: int) -> list[int]:
        """Return the ids to exclude from sampling, given that there are `width` logits.

        These are the ids that are only read, those beyond the vocabulary, such as padding and a family's own special
        tokens, and the unknown token, unless it also ends documents.
        """
        excluded = list(range(self.vocabulary.scored_size, width))
        unknown_id = self.vocabulary.unknown_id
        if unknown_id is not None and unknown_id != self.vocabulary.end_id and unknown_id < width:
            excluded.append(unknown_id)
        return excluded

    def generate(self, prompt: list[int], sampling: Sampling, suffix: list[int] | None = None) -> list[int]:
        """Continue the prompt, and return only the new token ids. The result depends on no seed but `sampling.seed`.

        `suffix` is the text after a gap to fill, and only a family that is not causal is given one. The default
        samples one token at a time, from the last `context` tokens.
        """
        return sample_continuations(self, [prompt], sampling)[0]

    @property
    def has_own_generate(self) -> bool:
        """Whether the family overrides `generate`. If not, several prompts can be continued in one batch."""
        return type(self).generate is not Family.generate


def target_ranks(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's place among its logits [tokens, vocab_size], from 1 for the likeliest.

    A target comes after all ids that it ties with. Otherwise a model whose logits are all equal would always be right.
    """
    less_likely = (logits < logits.gather(1, targets[:, None])).sum(1, dtype=torch.int32)
    return logits.shape[1] - less_likely


def _weights_of(model: nn.Module, module_type: type[nn.Linear | nn.Embedding]) -> list[Tensor]:
    return [module.weight for module in model.modules() if isinstance(module, module_type)]
