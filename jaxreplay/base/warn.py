"""Warnings that point at the user's line, however deep in the library they arise."""

import inspect
import warnings

_NOT_THE_USERS = "jaxreplay", "jax", "dataclasses", "contextlib"


def warn(message: str) -> None:
    """`warnings.warn`, whose own `skip_file_prefixes` needs Python 3.12."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
