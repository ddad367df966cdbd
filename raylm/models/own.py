"""A user's own architecture as a family: a plain module from ids to logits, or a subclass of `Family`."""

import hashlib
import inspect
import linecache
import os
import sys
import traceback
import types

from torch import Tensor, nn

from raylm.errors import UserError
from raylm.models.family import Cache, Family
from raylm.settings.families import OwnSettings
from raylm.vocabulary import Vocabulary


class PlainModule(Family):
    """It keeps no cache, so generation feeds it the whole context for each token."""

    def __init__(self, net: nn.Module, settings: OwnSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.net = net

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        logits = self.run(self.net, ids)
        shape = list(logits.shape) if isinstance(logits, Tensor) else None
        if not shape or shape[:-1] != list(ids.shape) or shape[-1] < self.vocabulary.size:
            raise UserError(
                f"model.family={self.settings.family} must return logits of shape {[*ids.shape, self.vocabulary.size]} "
                f"for ids of shape {list(ids.shape)}, and returned {shape or type(logits).__name__}."
            )
        return logits


def build(settings: OwnSettings, vocabulary: Vocabulary, seq_len: int, source: str | None) -> Family:
    where, _, name = settings.family.rpartition(":")
    kind = getattr(_module(where, source or ""), name, None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"model.family: {where} has no subclass of torch.nn.Module named {name}. Check the name.")
    if issubclass(kind, Family):
        return kind(settings, vocabulary, seq_len)
    signature = inspect.signature(kind)
    sizes = {"vocab_size": vocabulary.size, "seq_len": seq_len}
    arguments = {key: size for key, size in sizes.items() if key in signature.parameters} | (settings.model_extra or {})
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"model.family={settings.family}: {error}. Its constructor takes {', '.join(signature.parameters)}; "
            "raylm passes vocab_size, seq_len and each model.KEY that you set."
        ) from None
    return PlainModule(kind(**arguments), settings, vocabulary, seq_len)


def _module(where: str, source: str) -> types.ModuleType:
    """Made from the source that travels with the run, so it needs no file on a worker and never changes under it."""
    name = f"raylm_family_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = types.ModuleType(name)
    file = f"<{os.path.basename(where)} {name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # For tracebacks.
    if where.endswith(".py"):
        module.__file__ = where
        sys.path += [folder for folder in [os.path.dirname(where)] if folder not in sys.path]  # For its own imports.
    else:
        module.__package__ = where.rpartition(".")[0]
    try:
        exec(compile(source, file, "exec"), module.__dict__)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        line = lines[-1] if lines else getattr(error, "lineno", "?")
        raise UserError(f"model.family: {where} fails at line {line}: {type(error).__name__}: {error}") from None
    return module
