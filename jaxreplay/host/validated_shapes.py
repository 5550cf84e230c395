"""Skipping the validator for one step whose structure, shapes and dtypes it has passed before.

Only the values can then be at fault: an integer beyond its field, or a flag other than 0 and 1. Either changes when
it is cast. Such a call goes to the validator after all, so every refusal is the validator's.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay.base.types import DType, HostArray, PyTree
from jaxreplay.host.staging import Packing
from jaxreplay.storage.bits import is_key
from jaxreplay.writing.write import Append

_MOST = 16  # kinds of call to remember


class _Leaf(NamedTuple):
    span: slice  # of a row
    dtype: DType | None  # to cast to, if it comes in another
    exact: bool  # whether the cast must keep its values


class ValidatedShapes:
    """The kinds of call that have passed, for one store whose checks do not depend on what it holds."""

    def __init__(self, packing: Packing) -> None:
        self._spans = [slice(start, start + size) for start, size in zip(packing.starts, packing.sizes, strict=True)]
        self._known: dict[Hashable, tuple[list[_Leaf], bytes]] = {}

    def remember(self, arguments: PyTree, write: Append, row: memoryview) -> None:
        """Takes the `(data, mask, priorities)` of a call, the write that the validator made of them, and its row.

        That row has the defaults of whatever such a call leaves out.
        """
        stored = zip(jax.tree_util.tree_leaves_with_path(write.complete()), self._spans, strict=True)
        by_path, leaves = {path: (span, leaf.dtype) for (path, leaf), span in stored}, []
        for path, leaf in jax.tree_util.tree_leaves_with_path(arguments):
            # These always need the validator: a list that stands for one array, a masked array, and a PRNG key.
            if path not in by_path or isinstance(leaf, np.ma.MaskedArray) or is_key(by_path[path][1]):
                return
            (span, dtype), given = by_path[path], np.asarray(leaf).dtype
            assert np.size(leaf) * dtype.itemsize == span.stop - span.start, "The validator reshaped this leaf."
            stays = given == dtype and type(leaf) is not int
            leaves.append(_Leaf(span, None if stays else dtype, dtype.kind == "b" or given.kind in "iu"))
        if len(self._known) >= _MOST:
            self._known.clear()
        self._known[_kind_of(*jax.tree.flatten(arguments))] = leaves, bytes(row)

    def pack(self, arguments: PyTree) -> bytearray | None:
        """The row of a call, unless it needs the validator."""
        leaves, structure = jax.tree.flatten(arguments)
        if (known := self._known.get(_kind_of(leaves, structure))) is None:
            return None
        row = bytearray(known[1])
        for leaf, (span, dtype, exact) in zip(leaves, known[0], strict=True):
            array = given = np.asarray(leaf)
            if dtype is not None:
                if given.dtype == object:  # a Python int beyond 64 bits
                    return None
                array = _cast(given, dtype)
                if exact and np.count_nonzero(array != given):
                    return None
            row[span] = array.tobytes()
        return row


@np.errstate(over="ignore")
def _cast(array: HostArray, dtype: DType) -> HostArray:
    return array.astype(dtype)


def _kind_of(leaves: list[PyTree], structure: Hashable) -> Hashable:
    return structure, *[(type(x), getattr(x, "dtype", None), getattr(x, "shape", None)) for x in leaves]
