"""Builds a user's own architecture, named as `model.family=file.py:Name` or `package.module:Name`.

The class is either a subclass of `Family`, or an ordinary `nn.Module` from token ids to logits, which is wrapped in
`PlainModule`. It is loaded from the source code that is stored with the run, and not from the user's file. So workers
need no copy of that file, and editing it cannot change a run that has started.
"""

import hashlib
import inspect
import linecache
import os
import sys
import traceback
import types
from functools import partial
from typing import Any

from torch import Tensor, nn

from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Cache, Family
from raylm.models.flops import counted_flops_per_token
from raylm.settings.families import OwnSettings
from raylm.vocabulary import Vocabulary

SOURCE_HASH_LENGTH = 12  # Hexadecimal digits in a module's name. They only need to tell one process's sources apart.


class PlainModule(Family):
    """Makes a causal language model of a module that maps token ids [batch, length] to logits.

    It keeps no KV cache, so generation runs the module on the whole context for each new token.
    """

    def __init__(self, net: nn.Module, settings: OwnSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.net = net

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        logits = self.run(self.net, ids)
        shape = list(logits.shape) if isinstance(logits, Tensor) else None
        if not shape or shape[:-1] != list(ids.shape) or shape[-1] < self.vocabulary.size:
            expected_shape = [*ids.shape, self.vocabulary.size]
            raise UserError(
                f"model.family={self.settings.family} must return logits of shape {expected_shape} "
                f"for token ids of shape {list(ids.shape)}, and returned {shape or type(logits).__name__}."
            )
        return logits


def build(blueprint: Blueprint) -> Family:
    """Build a model that holds a user's code. Unless that code has a formula for its FLOPs, they are counted."""
    model = _build_family(blueprint.settings, blueprint.vocabulary, blueprint.seq_len, blueprint.source)
    if type(model).flops_per_token.__module__.startswith("raylm."):
        # The class's own method stays as it is, since a user's formula may add to what `super()` returns.
        model.flops_per_token = partial(counted_flops_per_token, blueprint)  # type: ignore[method-assign]
    return model


def _build_family(settings: OwnSettings, vocabulary: Vocabulary, seq_len: int, source: str | None) -> Family:
    """Run `source`, and build the class in it that `settings.family` names."""
    location, _, class_name = settings.family.rpartition(":")
    module = _load_module(location, source or "")
    model_class = getattr(module, class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise UserError(
            f"model.family: {location} has no subclass of torch.nn.Module named {class_name}. Check the name."
        )

    if issubclass(model_class, Family):
        return model_class(settings, vocabulary, seq_len)
    arguments = _constructor_arguments(model_class, settings, vocabulary, seq_len)
    return PlainModule(model_class(**arguments), settings, vocabulary, seq_len)


def _constructor_arguments(
    model_class: type[nn.Module], settings: OwnSettings, vocabulary: Vocabulary, seq_len: int
) -> dict[str, Any]:
    """Return each `model.KEY` that the user set, plus `vocab_size` and `seq_len` if the constructor takes them."""
    signature = inspect.signature(model_class)
    sizes = {"vocab_size": vocabulary.size, "seq_len": seq_len}
    arguments = {name: size for name, size in sizes.items() if name in signature.parameters}
    arguments.update(settings.model_extra or {})

    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"model.family={settings.family}: {error}. Its constructor takes {', '.join(signature.parameters)}; "
            "raylm passes vocab_size, seq_len and each model.KEY that you set."
        ) from None
    return arguments


def _load_module(location: str, source: str) -> types.ModuleType:
    """Run `source` as a module, once in each process. `location` is the file or module that it was read from."""
    source_hash = hashlib.sha256(source.encode()).hexdigest()[:SOURCE_HASH_LENGTH]
    module_name = f"raylm_family_{source_hash}"
    if module_name in sys.modules:
        return sys.modules[module_name]

    module = types.ModuleType(module_name)
    _enable_sibling_imports(module, location)

    # Registering the source under an invented file name lets tracebacks show its lines.
    file_name = f"<{os.path.basename(location)} {module_name}>"
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)

    sys.modules[module_name] = module
    try:
        exec(compile(source, file_name, "exec"), module.__dict__)
    except Exception as error:
        del sys.modules[module_name]
        line = _failing_line(error, file_name)
        raise UserError(f"model.family: {location} fails at line {line}: {type(error).__name__}: {error}") from None
    return module


def _enable_sibling_imports(module: types.ModuleType, location: str) -> None:
    """Let the user's code import the files beside it or, if it is in a package, use relative imports."""
    if location.endswith(".py"):
        module.__file__ = location
        folder = os.path.dirname(location)
        if folder not in sys.path:
            sys.path.append(folder)
    else:
        module.__package__ = location.rpartition(".")[0]


def _failing_line(error: Exception, file_name: str) -> int | str | None:
    """Return the last line of the user's source in the traceback. A syntax error has none, but carries its own."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file_name]
    if frames:
        return frames[-1].lineno
    return getattr(error, "lineno", "?")
