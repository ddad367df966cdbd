"""Scoring a model on downstream tasks, in `raylm evaluate` and during training.

One process turns the tasks into requests, and the answers into scores. The workers only answer requests.

- `suite.py` checks and scores all of `eval.tasks`. Start there.
- `scores.py` computes the scores of a task file, and `harness.py` has lm-eval compute those of its tasks.
- `scorer.py` is the model as a task sees it, and `adapter.py` presents that to lm-eval.
- `answering.py` answers a worker's part of the requests. It is the only module here that needs torch.
"""
