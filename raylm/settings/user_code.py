"""References to users' classes, such as `file.py:Name`, and reading the code behind them without running it."""

import ast
import importlib.util
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raylm.errors import UserError
from raylm.settings import notebook_code
from raylm.settings.families import BUILT_IN_FAMILIES
from raylm.storage import Place


def as_text(reference: Any) -> Any:
    """Turn a class, or the name of one in `__main__`, into a reference that other processes can follow."""
    if isinstance(reference, type):
        return notebook_code.name_of(reference)
    if not (isinstance(reference, str) and reference.startswith("__main__:")):
        return reference
    main = sys.modules["__main__"]
    found = getattr(main, reference.removeprefix("__main__:"), None)
    # Under `python -m`, the first release read the module's whole file, and its runs are known by that text.
    if not isinstance(found, type) or getattr(main, "__spec__", None):
        return reference
    return notebook_code.name_of(found)


def absolute(reference: str) -> str:
    file, _, class_name = as_text(reference).rpartition(":")
    return f"{Place.of(file)}:{class_name}" if file.endswith(".py") else reference


def find_source(reference: str) -> str | None:
    """Return the text of the file that `file.py:Name` or `package.module:Name` refers to, if there is one."""
    location = absolute(reference).rpartition(":")[0]
    file = location if location.endswith(".py") else _find_module_file(location)
    if not file or not Path(file).is_file():
        return None
    try:
        with tokenize.open(file) as text:  # This honours the file's encoding declaration, as an import would.
            return text.read()
    except (SyntaxError, UnicodeDecodeError, OSError) as error:
        raise UserError(f"{file} cannot be read as Python code: {error}. Save it as UTF-8.") from None


def read_source(key: str, reference: str) -> str:
    """Return the source code for the setting `model.KEY`."""
    location, _, class_name = reference.rpartition(":")
    if location == "__main__" and not hasattr(sys.modules[location], class_name):
        raise UserError(f"model.{key}={reference}: this notebook or script has no {class_name}. Define it first.")
    source = find_source(reference)
    if source is None:
        raise UserError(f"model.{key}={reference}: cannot find {location}. Give file.py:Name or package.module:Name.")
    return source


def _find_module_file(module: str) -> str | None:
    # `python -m raylm` searches the working directory for modules, but the `raylm` command would not.
    if "" not in sys.path:
        sys.path.append("")
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def extended_family(reference: Any) -> str | None:
    """Return the built-in family whose settings a user's class takes, because it is a subclass of that family's model.

    Settings are read before torch is imported, so this follows the names in the class's file and does not run it.
    """
    source = find_source(reference) if isinstance(reference, str) and ":" in reference else None
    try:
        tree = ast.parse(source or "")
    except (SyntaxError, ValueError):
        return None  # Building the model reports that, with the line.

    ancestors = set(_imported_ancestors(tree, str(reference).rpartition(":")[2]))
    for name, family in BUILT_IN_FAMILIES.items():
        if family.model.replace(":", ".") in ancestors and not _builds_settings(tree, family.settings.__name__):
            return name
    return None


def _imported_ancestors(tree: ast.Module, class_name: str) -> Iterator[str]:
    """Yield the full names that the bases of a class may have, and those of its bases in the same file."""
    full_names: dict[str, str] = {}
    starred_modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            full_names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            full_names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            starred_modules += [node.module for alias in node.names if alias.name == "*"]

    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    pending = [class_name]
    while pending:
        name = pending.pop()
        if name in classes:
            pending += [ast.unparse(base) for base in classes.pop(name).bases]
        else:
            first, dot, rest = name.partition(".")
            yield full_names.get(first, first) + dot + rest
            yield from (f"{module}.{name}" for module in starred_modules)


def _builds_settings(tree: ast.Module, settings_class: str) -> bool:
    """Under the first release, a subclass had to build its family's settings itself. Such code keeps its free keys."""
    calls = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(settings_class in call or "parse_model_settings" in call for call in calls)
