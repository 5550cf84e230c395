"""The optional libraries behind the file formats and the progress bar, which are imported when they are used."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Imports a module, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This call needs {module}. Install jaxreplay with its {extra} extra: pip install '.[{extra}]'."
        ) from error
