"""Loading a user's class from the source code that is stored with the run, and not from the user's file.

So workers need no copy of that file, and editing it cannot change a run that has started.
"""

import hashlib
import linecache
import os
import sys
import traceback
import types

from torch import nn

from raylm.errors import UserError

SOURCE_HASH_LENGTH = 12  # Hexadecimal digits in a module's name. They only need to tell one process's sources apart.


def load_class(key: str, reference: str, source: str) -> type[nn.Module]:
    """Run `source`, and return the class in it that the setting `model.KEY=reference` names."""
    location, _, class_name = reference.rpartition(":")
    found = getattr(_load_module(key, location, source), class_name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(
            f"model.{key}: {location} has no subclass of torch.nn.Module named {class_name}. Check the name."
        )
    return found


def _load_module(key: str, location: str, source: str) -> types.ModuleType:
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
        raise UserError(f"model.{key}: {location} fails at line {line}: {type(error).__name__}: {error}") from None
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
