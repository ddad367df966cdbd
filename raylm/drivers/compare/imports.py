"""Finds the files beside a user's model that it imports.

A run's identity holds only the model's own file. A comparison is repeated after each edit, and must not show the old
scores because the edit happened to be in the file next door.
"""

import ast
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from raylm.settings.families import ModelSettings


def hashes_of_imports(settings: ModelSettings) -> list[str]:
    """Hash each file that the model's code imports from its own folder, directly or through another such file."""
    hashes = set()
    for reference in settings.code_references().values():
        location = reference.rpartition(":")[0]
        is_file = location.endswith(".py")
        root = Path(location).parent if is_file else Path.cwd()
        starts = [Path(location)] if is_file else list(_files_of(location, root))
        for file in _imported_by(starts, root):
            hashes.add(hashlib.sha256(file.read_bytes()).hexdigest())
    return sorted(hashes)


def _imported_by(starts: list[Path], root: Path) -> set[Path]:
    pending = [file for file in starts if file.is_file()]
    found = set(pending)
    while pending:
        new = set(_imports_of(pending.pop(), root)) - found
        found |= new
        pending += new
    return found - set(starts[-1:])  # The model's own file is in the run's identity already.


def _imports_of(file: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # Importing the file will say what is wrong with it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, root)
        elif isinstance(node, ast.ImportFrom):
            folder = file.joinpath(*[".."] * node.level) if node.level else root
            for alias in node.names:  # Each name may be a module as well.
                module = f"{node.module}.{alias.name}" if node.module else alias.name
                yield from _files_of(module, Path(os.path.normpath(folder)))


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """Yield the files below `folder` that importing this module runs."""
    if not module or module.partition(".")[0] == "raylm":
        return
    for part in module.split("."):
        if not part.isidentifier():
            return
        yield from (file for file in (folder / f"{part}.py", folder / part / "__init__.py") if file.is_file())
        folder = folder / part
