"""All that it takes to build a model. It imports without torch."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raylm.settings.families import ModelSettings, OwnSettings
from raylm.vocabulary import Vocabulary

if TYPE_CHECKING:
    from raylm.models.family import Family

_CLASSES = {"gpt": "GPT", "moe": "MoE", "denoiser": "Denoiser", "rwkv7": "RWKV7", "srcn": "SRCN"}


@dataclass(frozen=True)
class Blueprint:
    settings: ModelSettings
    vocabulary: Vocabulary
    seq_len: int
    source: str | None = None  # The code of a user's own family, which so reaches workers and model folders.

    def build(self, seed: int = 0, device: str = "cpu") -> Family:
        """On the device "meta", nothing is allocated."""
        import torch

        with torch.random.fork_rng(devices=[]), torch.device(device):
            torch.default_generator.manual_seed(seed)
            if isinstance(self.settings, OwnSettings):
                from raylm.models import own

                return own.build(self.settings, self.vocabulary, self.seq_len, self.source)
            module = importlib.import_module(f"raylm.models.{self.settings.family}")
            return getattr(module, _CLASSES[self.settings.family])(self.settings, self.vocabulary, self.seq_len)
