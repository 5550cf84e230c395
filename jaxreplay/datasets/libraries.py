"""The optional libraries behind the file formats, which are imported when a format is used."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Imports a module, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This format needs {module}. Install jaxreplay with its {extra} extra: pip install '.[{extra}]'."
        ) from error
