"""A raylm model for lm-eval's own functions. It needs the extra `tasks`.

import lm_eval
from raylm.results.lm_eval import RaylmLM

results = lm_eval.simple_evaluate(RaylmLM("runs/first"), tasks=["hellaswag"], num_fewshot=5)
"""

import os

from raylm.artifacts.run import Run
from raylm.results.finding import find_model
from raylm.results.model import Model
from raylm.terminal import tracked
from raylm.training.tasks.adapter import ScorerLM
from raylm.training.tasks.answering import Answerer
from raylm.training.tasks.scorer import Scorer


class RaylmLM(ScorerLM):
    """It has lm-eval's `loglikelihood`, `loglikelihood_rolling` and `generate_until`, and chooses its own batches."""

    def __init__(self, model: Model | Run | str | os.PathLike[str], device: str = "auto") -> None:
        """`model` is what `raylm.load` returns, or anything that it takes. A loaded model stays on its device."""
        folder = find_model(model.path if isinstance(model, Model | Run) else model)
        loaded = model if isinstance(model, Model) else Model(folder, device)
        answerer = Answerer(loaded.module, loaded.tokenizer, track=lambda items: tracked(items, "Scoring", len(items)))
        super().__init__(
            lambda: Scorer(loaded.module, loaded.tokenizer, folder.blueprint, lambda chunks: [answerer.answer(chunks)])
        )
