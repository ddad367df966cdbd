"""Runs the model on one worker's part of the requests, and has the ranks of a training run score tasks together."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from raylm.data.stop_strings import StopStrings
from raylm.data.tasks import Tasks
from raylm.data.tokenizer import Tokenizer
from raylm.errors import RaylmError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.models.generation import generate_many
from raylm.models.likelihood import loglikelihood
from raylm.training.distributed import ProcessGroup
from raylm.training.evaluation import inference
from raylm.training.tasks.scorer import Answers, Chunk, GenerationChunk, Scorer, ScoringChunk
from raylm.training.tasks.scores import Scores
from raylm.training.tasks.suite import score_tasks


@dataclass(frozen=True)
class Answerer:
    model: Family
    tokenizer: Tokenizer
    precision: str = "fp32"
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    in_lockstep: bool = False  # Whether the model is sharded, so that all ranks must make the same passes.
    track: Callable[[Sequence[int]], Iterable[int]] = iter  # It may wrap the chunks in a progress bar.

    def answer(self, chunks: list[Chunk]) -> Answers:
        """Answer this rank's chunks, which are dealt out round-robin. All chunks are of one kind."""
        first, stride = self.process_group.rank, self.process_group.world_size
        if self.in_lockstep and isinstance(chunks[0], GenerationChunk):
            first, stride = 0, 1  # A sharded model generates for the same prompts on all ranks.

        answers: Answers = {}
        rounds = math.ceil(len(chunks) / stride)
        with inference(self.model, self.precision):
            for index in self.track(range(first, rounds * stride, stride)):
                # A rank that has run out of chunks answers an empty one, since the others may need its shards.
                chunk = chunks[index] if index < len(chunks) else ScoringChunk([])
                if isinstance(chunk, GenerationChunk):
                    answers[index] = self._generate(chunk)
                else:
                    answers[index] = loglikelihood(self.model, chunk.requests, self._any_rank)
        return answers

    def _any_rank(self, is_busy: bool) -> bool:
        if not self.in_lockstep:
            return is_busy
        return bool(self.process_group.all_reduce(torch.tensor(int(is_busy), device=self.process_group.device)))

    def _generate(self, chunk: GenerationChunk) -> list[str]:
        stops = StopStrings(self.tokenizer, chunk.stop)
        if self.in_lockstep:  # Never stopping early keeps the ranks in step, even if they round apart.
            sampling = chunk.sampling.model_copy(update={"stop_at_end": False})
            generated = generate_many(self.model, chunk.prompts, sampling)
        else:
            generated = generate_many(self.model, chunk.prompts, chunk.sampling, stops.is_reached)
        return [stops.text(prompt, new_ids) for prompt, new_ids in zip(chunk.prompts, generated, strict=True)]


def score_together(tasks: Tasks, blueprint: Blueprint, answerer: Answerer) -> dict[str, Scores]:
    """Return the scores on every rank. All ranks must call this.

    Only rank 0 runs the tasks, so only it needs lm-eval and its data. It broadcasts lists of chunks for all to answer,
    and at last the scores or an error.
    """
    process_group = answerer.process_group

    def answer(chunks: list[Chunk]) -> list[Answers | RaylmError]:
        """An error is gathered like an answer. If one rank raised it here, the others would wait for that rank."""
        outcome: Answers | RaylmError
        try:
            outcome = answerer.answer(chunks)
        except RaylmError as error:
            outcome = error
        return process_group.all_gather_object(outcome)

    def ask(chunks: list[Chunk]) -> list[Answers]:
        answers = []
        for outcome in answer(process_group.broadcast_object(chunks)):
            if isinstance(outcome, RaylmError):
                raise outcome
            answers.append(outcome)
        return answers

    message: list[Chunk] | dict[str, Scores] | RaylmError = {}
    if process_group.is_rank_zero:
        try:
            message = score_tasks(tasks, Scorer(answerer.model, answerer.tokenizer, blueprint, ask))
        except RaylmError as error:
            message = error
    while isinstance(message := process_group.broadcast_object(message), list):
        answer(message)
    if isinstance(message, RaylmError):
        raise message
    return message
