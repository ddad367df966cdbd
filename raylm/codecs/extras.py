"""Importing the libraries that only speech needs."""

import importlib
from types import ModuleType

from raylm.errors import UserError


def require(module: str, requirement: str = "raylm[speech]") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"Audio needs {module} here ({error}). Install it with pip install '{requirement}'.") from None
