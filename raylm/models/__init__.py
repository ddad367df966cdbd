"""The model families. A family is an architecture together with its loss, its evaluation and its way of sampling.

`family.py` defines `Family`, the interface that the training loop uses. `gpt`, `moe`, `denoiser`, `rwkv7` and `srcn`
implement it, and `own` loads a user's implementation. Nothing here knows about Ray or about how runs are stored.

`likelihood` and `generation` score and continue token ids with any causal family, in the batches that `batching` forms.
`likelihood_bound` scores them with a denoiser, and `speaking` samples an utterance from a model of speech.
`rwkv7_step` is its fast path for a small `rwkv7` on a CPU.
"""
