"""Giving a file to a class that has none of its own, because it was defined in a notebook, a script or a function.

The file holds the class and all that it uses from there: other classes and functions as source code, constants as their
values, and imports. Nothing else of the notebook is in it, so loading it trains nothing, and editing another cell does
not make a new run. From then on the class is treated as any `file.py:Name`.

If Python did not keep the source code, as in `python -c`, or the class uses an object that cannot be written as a
constant, the file holds a pickle instead. That loads only under the same version of Python.
"""

import ast
import base64
import builtins
import hashlib
import inspect
import linecache
import os
import re
import symtable
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from raylm.errors import UserError
from raylm.storage import Place
from raylm.terminal import warn

_HASH_DIGITS = 12

# The ancestors are spelled out, so that a subclass of a built-in family can be recognised without running the file.
_PICKLE_HEADING = '"""A pickled class'
_PICKLED_CLASS = (
    _PICKLE_HEADING
    + ''' for Python {version}. It is no source code, because {reason}."""

import base64
import pickle

import {ancestor.__module__}

_pickled = pickle.loads(base64.b64decode("""
{data}"""))


class {name}(_pickled, {ancestor.__module__}.{ancestor.__name__}):
    pass
'''
)


class _NoSource(Exception):
    """Its message says why the class cannot be written as source code."""


def name_of(cls: type) -> str:
    """Return the text that names a class in `model.family`, `model.mixer` or `model.mlp`."""
    if _is_importable(cls):
        return f"{cls.__module__}:{cls.__name__}"

    reason = None
    try:
        source = _Collector().source_of(cls)
    except _NoSource as error:
        reason = str(error)
        source = _pickled(cls, reason)

    source_hash = hashlib.sha256(source.encode()).hexdigest()[:_HASH_DIGITS]
    state_folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    file = Place.of(Path(state_folder, "raylm", "classes", f"{cls.__name__}_{source_hash}.py"))
    if not file.exists():
        file.write(source.encode())
        if reason:
            warn(
                f"{cls.__name__} is stored as a pickle, because {reason}. Its models will load only under this version "
                "of Python. To keep them for longer, put the class in a file."
            )
    return f"{file}:{cls.__name__}"


def is_pickled(source: str) -> bool:
    return source.startswith(_PICKLE_HEADING)


def _is_importable(value: Any) -> bool:
    """Whether `from module import name` gives this class or function in another process."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or module.__name__ in ("__main__", "__mp_main__") or getattr(module, "__spec__", None) is None:
        return False
    return getattr(module, getattr(value, "__name__", ""), None) is value


class _Collector:
    """Writes a module in which each definition comes after those that it uses."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.imports: set[str] = set()
        self.definitions: list[str] = []

    def source_of(self, cls: type) -> str:
        self._add(cls.__name__, cls, vars(sys.modules.get(cls.__module__, builtins)))
        sections = ["\n".join(["from __future__ import annotations", *sorted(self.imports)]), *self.definitions]
        return "\n\n\n".join(sections) + "\n"

    def _add(self, name: str, value: Any, scope: Mapping[str, Any]) -> None:
        if name in self.values:
            if self.values[name] is not value:
                raise _NoSource(f"it uses two different things that are named {name}")
            return
        self.values[name] = value

        if isinstance(value, ModuleType):
            self.imports.add(f"import {name}" if name == value.__name__ else f"import {value.__name__} as {name}")
        elif callable(value) and _is_importable(value):
            alias = "" if name == value.__name__ else f" as {name}"
            self.imports.add(f"from {value.__module__} import {value.__name__}{alias}")
        elif isinstance(value, type | FunctionType) and value.__name__ != name:
            self._add(value.__name__, value, scope)
            self.definitions.append(f"{name} = {value.__name__}")
        elif isinstance(value, type | FunctionType):
            self._add_definition(value, _scope_of(value, scope))
        else:
            self.definitions.append(f"{name} = {self._constant(name, value)}")

    def _add_definition(self, value: type | FunctionType, scope: Mapping[str, Any]) -> None:
        source = _definition_of(value)
        tree = ast.parse(source)
        used_names = set(_global_names(symtable.symtable(source, "<class>", "exec")))
        # A base class or a default value may have come from a scope that is gone, or from a name that was reused since.
        known = dict(scope) | _values_at_definition(value, tree.body[0])
        for name in sorted(used_names - {value.__name__}):
            if name in known and not name.startswith("__"):
                self._add(name, known[name], scope)
            elif not hasattr(builtins, name) and not name.startswith("__"):
                raise _NoSource(f"it uses {name}, which is no longer defined")

        # `import a.b` binds only the name a.
        for node in ast.walk(tree):
            dotted = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if dotted in sys.modules and isinstance(self.values.get(dotted.partition(".")[0]), ModuleType):
                self.imports.add(f"import {dotted}")
        self.definitions.append(source)

    def _constant(self, name: str, value: Any) -> str:
        if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
            self.imports.add("import torch")
            return repr(value) if type(value).__name__ == "dtype" else f"torch.{value!r}"
        if type(value) is float:
            return repr(value) if abs(value) < float("inf") else f'float("{value}")'
        if type(value) is set and value:  # A set's order differs from process to process.
            return "{" + ", ".join(sorted(self._constant(name, item) for item in value)) + "}"
        if type(value) in (bool, int, str, bytes, type(None), list, tuple, dict, set):
            with suppress(ValueError, SyntaxError):
                ast.literal_eval(repr(value))
                return repr(value)
        raise _NoSource(f"it uses {name}, which is a {type(value).__name__} and no plain constant")


def _functions_of(value: type | FunctionType) -> list[FunctionType]:
    """Return a function without its decorators, or the methods that were written in a class's body."""
    if not isinstance(value, type):
        return [inspect.unwrap(value)]
    members = [member.fget if isinstance(member, property) else member for member in vars(value).values()]
    methods: list[Any] = [member for member in members if isinstance(member, FunctionType | staticmethod | classmethod)]
    functions = [inspect.unwrap(method) for method in methods]
    return [function for function in functions if getattr(function, "__qualname__", "").startswith(value.__qualname__)]


def _scope_of(value: type | FunctionType, outer_scope: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables that a definition can see."""
    functions = _functions_of(value)
    scope = dict(functions[0].__globals__ if functions else outer_scope)
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                scope[name] = cell.cell_contents
    return scope


def _values_at_definition(value: type | FunctionType, node: ast.stmt) -> dict[str, Any]:
    """Return what the plain names among a definition's bases and default values stood for when it ran."""
    values: dict[str, Any] = {}
    if isinstance(value, type) and isinstance(node, ast.ClassDef) and len(node.bases) == len(value.__bases__):
        bases = zip(node.bases, vars(value).get("__orig_bases__", value.__bases__), strict=False)
        values |= {base.id: cls for base, cls in bases if isinstance(base, ast.Name)}
    functions = {function.__name__: function for function in _functions_of(value)}
    for child in node.body if isinstance(node, ast.ClassDef) else [node]:
        if isinstance(child, ast.FunctionDef) and child.name in functions:
            defaults = zip(child.args.defaults, functions[child.name].__defaults__ or (), strict=False)
            values |= {default.id: held for default, held in defaults if isinstance(default, ast.Name)}
    return values


def _definition_of(value: type | FunctionType) -> str:
    """Find a definition by its functions' line numbers. `inspect.getsource` cannot find a notebook's classes."""
    for function in _functions_of(value):
        code = function.__code__
        for node, lines, source in _definitions_in(code.co_filename, value):
            if code.co_firstlineno in lines:
                _check_unchanged(value, node)
                return source

    # A class without methods, such as a dataclass, has no line numbers. It is found if no other has had its name.
    if isinstance(value, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        cells = [name for name, entry in list(linecache.cache.items()) if len(entry) > 1 and entry[1] is None]
        own_cells = [name for name in cells if "raylm_family_" not in name]
        found = {
            source: node for name in ([file] if file else own_cells) for node, _, source in _definitions_in(name, value)
        }
        if len(found) == 1:
            ((source, node),) = found.items()
            _check_unchanged(value, node)
            return source
    raise _NoSource(f"Python did not keep the source code of {value.__name__}")


def _definitions_in(file: str, value: type | FunctionType) -> Iterator[tuple[ast.AST, range, str]]:
    """Yield the node, the line numbers and the text of each definition in a file or a cell that has this one's name."""
    lines = linecache.getlines(file)
    try:
        tree = ast.parse("".join(lines))
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.ClassDef if isinstance(value, type) else ast.FunctionDef)
            and node.name == value.__name__
        ):
            first = min(part.lineno for part in [node, *node.decorator_list])
            last = node.end_lineno or first
            # Dedenting would also change the text in a string of several lines.
            source = ast.unparse(node) if node.col_offset else "".join(lines[first - 1 : last]).rstrip()
            yield node, range(first, last + 1), source


def _check_unchanged(value: type | FunctionType, node: ast.AST) -> None:
    """A later cell may have replaced a method or a constant of a class, which its source code would not show."""
    if not isinstance(value, type) or not isinstance(node, ast.ClassDef) or node.decorator_list:
        return
    own_functions = _functions_of(value)
    literals = {}
    for statement in node.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
            literals[ast.unparse(statement.targets[0])] = statement.value.value
    for name, member in vars(value).items():
        is_foreign = isinstance(member, FunctionType) and inspect.unwrap(member) not in own_functions
        if is_foreign or (name in literals and literals[name] is not member and literals[name] != member):
            raise _NoSource(f"{value.__name__}.{name} was set after the class was defined")


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "module"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


def _pickled(cls: type, reason: str) -> str:
    import cloudpickle

    try:
        data = cloudpickle.dumps(cls)
    except Exception as error:
        raise UserError(
            f"The class {cls.__name__} cannot be stored, because {reason}, and pickling it fails: {error}. "
            "Put it in a file, and give it as file.py:Name."
        ) from None
    ancestor = next(base for base in cls.__mro__ if _is_importable(base))
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    text = "\n".join(textwrap.wrap(base64.b64encode(_with_stable_ids(data)).decode(), 120))
    return _PICKLED_CLASS.format(name=cls.__name__, version=version, reason=reason, data=text, ancestor=ancestor)


def _with_stable_ids(data: bytes) -> bytes:
    """cloudpickle gives each class a random id. With ids computed from the rest, the same class makes the same run."""
    random_id = re.compile(rb"(?<=\x8c\x20)[0-9a-f]{12}4[0-9a-f]{19}")  # A UUID in a pickled string of 32 bytes.
    content_hash = hashlib.sha256(random_id.sub(b"", data))

    def next_id(match: re.Match[bytes]) -> bytes:
        content_hash.update(b"next")
        return content_hash.hexdigest()[: len(match[0])].encode()

    return random_id.sub(next_id, data)
