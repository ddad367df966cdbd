"""The settings of text generation."""

from typing import Annotated, Literal

from pydantic import Field

from raylm.settings.section import Count, Natural, NonNegative, Section, Share

# Limits far above real use, so that a mistyped number is refused at once.
MAX_TOKENS = 1_000_000_000
MAX_MASKS = 1_000_000
MAX_PENALTY = 1e6  # A larger penalty, or its inverse, could turn a logit into infinity.

Masks = Annotated[Count, Field(le=MAX_MASKS)]


class Sampling(Section):
    """How to sample tokens. A family may have other defaults than these."""

    max_tokens: Annotated[Count, Field(le=MAX_TOKENS)] = 100
    """The maximum number of tokens to generate."""
    temperature: NonNegative = 1.0
    """The softmax temperature. 0 is greedy decoding, which always takes the most likely token."""
    top_k: Annotated[Natural, Field(le=MAX_TOKENS)] = 0
    """Sample from only the K most likely tokens. 0 samples from all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the smallest set of most likely tokens whose total probability exceeds this (nucleus sampling)."""
    repetition_penalty: Annotated[float, Field(ge=1 / MAX_PENALTY, le=MAX_PENALTY)] = 1.0
    """A value above 1 makes tokens that have already occurred less likely."""
    stop_at_end: bool = True
    """Stop at the end of a document, instead of starting another. `gpt` and `moe` go on by default."""
    seed: Natural = 42
    """The random seed for sampling."""


class Filling(Sampling):
    """The additional settings of a model that generates by filling in masks."""

    gap: Masks = 3
    """The number of tokens to fill in between the prompt and the suffix."""
    block: Masks = 16
    """The number of masks that are appended at a time to continue a prompt."""
    passes: Masks = 16
    """The maximum number of forward passes for filling one gap or block."""
    policy: Literal["confidence", "left_to_right", "adaptive"] = "confidence"
    """How each pass chooses the positions to unmask."""
    threshold: Share = 0.85
    """The `adaptive` policy unmasks every position whose proposed token has at least this probability."""
