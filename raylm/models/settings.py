"""Re-exports of `raylm.settings`, for users' families that import these names from here. New code need not."""

from raylm.settings.families import (
    FAMILIES,
    DenoiserSettings,
    GPTSettings,
    ModelSettings,
    MoESettings,
    OwnSettings,
    RWKV7Settings,
    SequenceLayout,
    SRCNSettings,
    parse_model_settings,
)
from raylm.settings.sampling import Filling, Sampling
from raylm.settings.section import Count, Fraction, Natural, NonNegative, Positive, Section, Share

Layout = SequenceLayout

__all__ = [
    "FAMILIES",
    "Count",
    "DenoiserSettings",
    "Filling",
    "Fraction",
    "GPTSettings",
    "Layout",
    "MoESettings",
    "ModelSettings",
    "Natural",
    "NonNegative",
    "OwnSettings",
    "Positive",
    "RWKV7Settings",
    "SRCNSettings",
    "Sampling",
    "Section",
    "Share",
    "parse_model_settings",
]
