"""Presents a `Scorer` as a model of lm-eval. It needs the extra `tasks`."""

from collections.abc import Callable
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from raylm.errors import UserError
from raylm.training.tasks.scorer import Prompt, Scorer

_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "repetition_penalty")


class ScorerLM(LM):
    def __init__(self, scorer: Callable[[], Scorer]) -> None:
        """`scorer` is called for each list of requests."""
        super().__init__()
        self._scorer = scorer

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        answers = self._scorer().loglikelihood([request.args for request in requests])
        return [(answer.log_likelihood, answer.is_greedy) for answer in answers]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        answers = self._scorer().loglikelihood_rolling([request.args[0] for request in requests])
        return [answer.log_likelihood for answer in answers]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._scorer().generate([_to_prompt(*request.args) for request in requests])


def _to_prompt(text: str, generation_kwargs: dict[str, Any]) -> Prompt:
    given: dict[str, Any] = dict(normalize_gen_kwargs(generation_kwargs))
    if given.get("num_beams", 1) > 1:
        raise UserError("This task asks for beam search, which raylm does not have. Leave out the task or num_beams.")
    options = {"max_tokens": given["max_gen_toks"], "temperature": 1.0 if given["do_sample"] else 0.0}
    options |= {key: given[key] for key in _SAMPLING_OPTIONS if given.get(key) is not None}
    return Prompt(text, tuple(string for string in given["until"] if string), options)
