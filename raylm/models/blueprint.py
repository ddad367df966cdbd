"""A description of a model from which any process can build it. This module imports without torch."""

from __future__ import annotations

import pkgutil
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from raylm.settings.families import BUILT_IN_FAMILIES, ModelSettings
from raylm.settings.families import OwnSettings as OwnSettings  # Users' stored families may import it from here.
from raylm.vocabulary import Vocabulary

if TYPE_CHECKING:
    from raylm.models.family import Family


@dataclass(frozen=True)
class Blueprint:
    """Everything that is needed to build a model, apart from its weights."""

    settings: ModelSettings
    vocabulary: Vocabulary
    seq_len: int
    # The source code of a user's own family. Holding it here carries it to the workers and into model folders.
    source: str | None = None
    # The files of the published model that the weights descend from, by name; see `raylm.artifacts.published`.
    published_files: dict[str, str] | None = field(default=None, repr=False, compare=False)
    # The length of the sequences in earlier training, if that is longer than `seq_len`.
    earlier_seq_len: int | None = None
    # The source code of `model.mixer` and `model.mlp`, by that key.
    part_sources: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def sources(self) -> dict[str, str]:
        """All of the user's code in this model, by the key of the setting that names it."""
        return ({} if self.source is None else {"family": self.source}) | self.part_sources

    def with_sources(self, sources: dict[str, str]) -> Blueprint:
        parts = {key: source for key, source in sources.items() if key != "family"}
        return replace(self, source=sources.get("family"), part_sources=parts)

    def build(self, seed: int = 0, device: str = "cpu", *, for_loading: bool = False) -> Family:
        """Build the model with initial weights drawn from `seed`. On the device "meta", no memory is allocated.

        Drawing a billion weights takes half a minute. If stored weights will replace them, `for_loading` skips that.
        """
        import torch

        from raylm.models.skip_init import SkipRandomInit

        # Forking leaves the caller's CPU random state as it was.
        with torch.random.fork_rng(devices=[]), torch.device(device):
            torch.default_generator.manual_seed(seed)
            settings = self.settings.keeping_context(self.earlier_seq_len) if self.earlier_seq_len else self.settings
            if settings.code_references():
                from raylm.models import own

                return own.build_from(replace(self, settings=settings), seed)
            model_class = pkgutil.resolve_name(BUILT_IN_FAMILIES[settings.family].model)
            # A user's code, above, is always initialised, since it may draw tensors that are not stored.
            with SkipRandomInit() if for_loading else nullcontext():
                return model_class(settings, self.vocabulary, self.seq_len)
