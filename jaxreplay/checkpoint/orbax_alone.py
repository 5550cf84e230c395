"""Orbax for one of several `jax.distributed` processes, acting alone. The files are the same as ever.

This module imports Orbax, which takes seconds, so import it only where it is used.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


def checkpointer(**options: Any) -> Any:
    """One that saves NumPy arrays, restores any, and waits for no other process."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # The default registry is shared, and a handler would make this process its primary host for other threads too.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _NumpyOnAnyProcess()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
    return _Uncounted(handler, multiprocessing_options=alone, **options)


class _NumpyOnAnyProcess(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler writes on process 0 only, whichever process is the primary host."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        for value, info in zip(values, infos, strict=True):
            kind = {"global_shape": value.shape, "local_shape": value.shape, "dtype": value.dtype}
            spec = ocp.type_handlers.get_json_tspec_write(info, use_ocdbt=True, process_index=0, **kind)
            await self._open_and_write(value, spec | {"dtype": value.dtype.name}, info.ts_context)
        return []


class _Uncounted(ocp.Checkpointer):
    def synchronize_next_awaitable_signal_operation_id(self) -> None:
        """Orbax numbers its saves, and the processes' later saves together rely on their having counted alike."""
