"""The settings of generation."""

from typing import Annotated, Literal

from pydantic import Field

from raylm.settings.section import Count, Natural, NonNegative, Positive, Section, Share


class Sampling(Section):
    """How to generate. Each family has its own defaults."""

    max_tokens: Count = 100
    """New tokens at most."""
    temperature: NonNegative = 1.0
    """0 always takes the likeliest token."""
    top_k: Natural = 0
    """Draw from this many likeliest tokens; 0 for all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the fewest likeliest tokens whose mass exceeds this."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes tokens that have occurred less likely."""
    stop_at_end: bool = True
    """Stop at the end of a document, rather than begin another."""
    seed: Natural = 42
    """Fixes the draws."""


class Filling(Sampling):
    """The further choices of a model that fills in masks."""

    gap: Count = 3
    """Tokens to fill in between the prompt and the suffix."""
    block: Count = 16
    """Masks appended at a time when continuing."""
    passes: Count = 16
    """Passes through the model at most, for a gap or a block."""
    policy: Literal["confidence", "left_to_right", "adaptive"] = "confidence"
    """Which proposals a pass fixes."""
    threshold: Share = 0.85
    """`adaptive` fixes every proposal at least this likely."""
