"""Pretrain language models on Ray.

The names in `__all__` are the public interface. Start with `pretrain` in `api.py`; docs/architecture.md describes the
packages behind it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylm.api import (
        batch,
        cache,
        check,
        compare,
        evaluate,
        export,
        load,
        plan,
        prepare,
        pretrain,
        report,
        status,
        stop,
        sweep,
    )
    from raylm.artifacts.run import Run
    from raylm.data.dataset import Dataset
    from raylm.drivers.check.findings import Check
    from raylm.drivers.planning import Plan
    from raylm.errors import Diverged, RaylmError, Stopped, StorageError, UserError
    from raylm.models.family import Batch, Cache, Family, Group, Outcome
    from raylm.results.comparison.result import Comparison
    from raylm.results.model import Model
    from raylm.results.scaling import ScalingLaw, fit_scaling
    from raylm.results.speech import Speech
    from raylm.settings.config import Config
    from raylm.settings.sampling import Sampling
    from raylm.terminal import quiet
    from raylm.vocabulary import Vocabulary

# Each public name is imported from its module on first use, so that `import raylm` does not wait for torch.
_NAMES_BY_MODULE = {
    "raylm.api": [
        "batch", "cache", "check", "compare", "evaluate", "export", "load", "plan", "prepare", "pretrain",
        "report", "status", "stop", "sweep",
    ],
    "raylm.settings.config": ["Config"],
    "raylm.data.dataset": ["Dataset"],
    "raylm.errors": ["Diverged", "RaylmError", "Stopped", "StorageError", "UserError"],
    "raylm.models.family": ["Batch", "Cache", "Family", "Group", "Outcome"],
    "raylm.settings.sampling": ["Sampling"],
    "raylm.drivers.check.findings": ["Check"],
    "raylm.drivers.planning": ["Plan"],
    "raylm.results.comparison.result": ["Comparison"],
    "raylm.results.model": ["Model"],
    "raylm.results.scaling": ["ScalingLaw", "fit_scaling"],
    "raylm.results.speech": ["Speech"],
    "raylm.artifacts.run": ["Run"],
    "raylm.terminal": ["quiet"],
    "raylm.vocabulary": ["Vocabulary"],
}  # fmt: skip
__all__ = [
    "Batch", "Cache", "Check", "Comparison", "Config", "Dataset", "Diverged", "Family", "Group", "Model", "Outcome",
    "Plan", "RaylmError", "Run", "Sampling", "ScalingLaw", "Speech", "Stopped", "StorageError", "UserError",
    "Vocabulary",
    "batch", "cache", "check", "compare", "evaluate", "export", "fit_scaling", "load", "plan", "prepare", "pretrain",
    "quiet", "report", "status", "stop", "sweep",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("raylm")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'raylm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
