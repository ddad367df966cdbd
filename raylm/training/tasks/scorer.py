"""A model as a task sees it: text goes in, and log-likelihoods or continuations come out.

The requests are tokenized and cut into chunks here, and answered elsewhere. The chunks do not depend on the number of
workers, so neither do the batches, nor their rounding.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from raylm.artifacts.model_text import ModelText
from raylm.artifacts.published import Published
from raylm.data.tokenizer import Tokenizer
from raylm.errors import Diverged
from raylm.models.blueprint import Blueprint
from raylm.settings.sampling import Sampling

if TYPE_CHECKING:
    from raylm.models.family import Family

REQUESTS_PER_CHUNK = 512
PROMPTS_PER_CHUNK = 64
UNLIMITED_WINDOW = 2048  # A model without a limit reads a long document in windows of this many tokens.

Pair = tuple[str, str]  # A context and its continuation.
Ids = tuple[int, ...]
IdPair = tuple[Ids, Ids]


class Likelihood(NamedTuple):
    log_likelihood: float  # In nats.
    is_greedy: bool
    is_truncated: bool  # The model could not see all of the text at once.
    has_unknown: bool  # The tokenizer lacks some of its characters.


class Prompt(NamedTuple):
    text: str
    stop: tuple[str, ...]
    options: dict[str, Any]  # Fields of `Sampling`.


class ScoringChunk(NamedTuple):
    """It is answered with a log-likelihood and whether that is greedy, for each request."""

    requests: list[IdPair]


class GenerationChunk(NamedTuple):
    """It is answered with a text for each prompt."""

    prompts: list[list[int]]
    stop: tuple[str, ...]
    sampling: Sampling


Chunk = ScoringChunk | GenerationChunk
Answers = dict[int, list[Any]]  # One worker's, by the index of the chunk.


class Scorer:
    """It remembers its answers, so it serves one state of the weights."""

    def __init__(
        self, model: Family, tokenizer: Tokenizer, blueprint: Blueprint, ask: Callable[[list[Chunk]], list[Answers]]
    ) -> None:
        """`ask` returns the answers of all workers. The model is never run here, and may be on the "meta" device."""
        from raylm.models.likelihood import check_requests  # It imports torch.

        check_requests(model, [])
        self.model = model
        self._text = ModelText(tokenizer, blueprint)
        self._ask = ask
        self._known: dict[IdPair, tuple[float, bool]] = {}
        published_stop_ids = Published(blueprint.published_files or {}).stop_ids
        self._end_tokens = tuple(tokenizer.decode([token_id]) for token_id in {*model.stop_ids, *published_stop_ids})

    def loglikelihood(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        """A continuation that the model cannot take at once is scored in windows, each half full of earlier text."""
        limit = self.model.longest_continuation
        windows = []
        for pair in pairs:
            context, continuation = self._text.encode_pair(*pair)
            size = math.ceil(limit / 2) if limit and len(continuation) > limit else len(continuation)
            windows.append(self._windows(context, continuation, size, self.model.context))
        return self._score(windows)

    def loglikelihood_rolling(self, texts: Sequence[str]) -> list[Likelihood]:
        """Score whole documents, in windows that do not overlap, as lm-eval does."""
        size = self.model.longest_continuation or UNLIMITED_WINDOW
        windows = []
        for text in texts:
            start, token_ids = self._text.encode_pair("", text)
            windows.append(self._windows(start, token_ids, size, self.model.context or size))
        return self._score(windows)

    def _windows(self, context: list[int], continuation: list[int], size: int, reach: int | None) -> _Windows:
        """Cut a continuation into parts of this size. The model reads at most `reach` tokens to score each."""
        token_ids = (*context, *continuation)
        requests = []
        for start in range(len(context), len(token_ids), max(1, size)):
            stop = min(start + size, len(token_ids))
            first = max(0, stop - reach - 1) if reach else 0  # The last token is only a target.
            requests.append((token_ids[first:start], token_ids[start:stop]))
        is_truncated = len(requests) > 1 or bool(reach and len(token_ids) > reach + 1)
        return _Windows(requests, is_truncated, self._text.has_unknown(token_ids))

    def _score(self, texts: list[_Windows]) -> list[Likelihood]:
        # Equal requests are scored once, so that they tie exactly. Sorting brings together those that share a context,
        # and those whose lengths suit one batch.
        new = {request for windows in texts for request in windows.requests} - self._known.keys()
        ordered = sorted(new, key=lambda request: (len(request[0]), request[0], len(request[1]), request[1]))
        answers = self._answer([ScoringChunk(part) for part in _parts(ordered, REQUESTS_PER_CHUNK)])
        if not all(math.isfinite(log_likelihood) for log_likelihood, _ in answers):
            raise Diverged("The model's log-likelihood of a task's text is not finite. It has diverged.")
        self._known.update(zip(ordered, answers, strict=True))

        return [
            Likelihood(
                log_likelihood=math.fsum(self._known[request][0] for request in windows.requests),
                is_greedy=all(self._known[request][1] for request in windows.requests),
                is_truncated=windows.is_truncated,
                has_unknown=windows.has_unknown,
            )
            for windows in texts
        ]

    def generate(self, prompts: Sequence[Prompt]) -> list[str]:
        """Continue each prompt up to its first stop string or the end of the document."""
        groups: dict[tuple[tuple[str, ...], str], list[tuple[int, list[int]]]] = defaultdict(list)
        repeats: Counter[str] = Counter()
        for index, prompt in enumerate(prompts):
            # A task repeats a prompt to get several samples, so each repeat has a seed of its own.
            options = self.model.sampling.model_dump() | {"stop_at_end": True, "seed": repeats[repr(prompt)]}
            repeats[repr(prompt)] += 1
            sampling = self.model.sampling.checked(options | prompt.options)
            token_ids = self._text.with_start(self._text.encode(prompt.text))
            # As in lm-eval, a prompt loses its first tokens to leave room for the answer. If the answer alone may fill
            # the context, the prompt stays whole, and generation reads the latest tokens that fit.
            room = (self.model.context or 0) - sampling.max_tokens
            if room > 0:
                token_ids = token_ids[-room:]
            groups[prompt.stop, sampling.model_dump_json()].append((index, token_ids))

        indices: list[int] = []
        chunks: list[Chunk] = []
        for (stop, settings), members in groups.items():
            sampling = self.model.sampling.model_validate_json(settings)
            for part in _parts(sorted(members, key=lambda member: len(member[1])), PROMPTS_PER_CHUNK):
                indices += [index for index, _ in part]
                chunks.append(GenerationChunk([token_ids for _, token_ids in part], stop + self._end_tokens, sampling))
        return [text for _, text in sorted(zip(indices, self._answer(chunks), strict=True))]

    def _answer(self, chunks: list[Chunk]) -> list[Any]:
        """The answers to all requests of these chunks, in order."""
        if not chunks:
            return []
        by_chunk = {index: answers for worker in self._ask(chunks) for index, answers in worker.items()}
        return [answer for index in range(len(chunks)) for answer in by_chunk[index]]


class _Windows(NamedTuple):
    """The requests whose log-likelihoods add up to that of one text."""

    requests: list[IdPair]
    is_truncated: bool
    has_unknown: bool


def _parts(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
