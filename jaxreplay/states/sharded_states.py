"""The state of a buffer that is split over devices: a batch of ordinary states, which knows its mesh."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from jaxreplay.base.loops import over_batch
from jaxreplay.base.node import describe, is_donated, static
from jaxreplay.base.spread import Axis, Spread
from jaxreplay.base.types import Data, PyTree
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.states.buffer_states import BufferState


class ShardedState(BufferState[Data]):
    """What a `Sharded` holds, with each device's part on that device. Its fields are private.

    It is a `BufferState`, so one annotation serves a training step on one device and on many.
    """

    # Every leaf has an axis of shards, after any that `vmap` added. The settings are those of one shard.
    spread: Spread = static()

    @classmethod
    def of_each(cls, spread: Spread, make: Callable[..., BufferState], *arguments: PyTree) -> "ShardedState":
        """The states that each device makes for itself, from the same arguments."""

        def own(*arguments: PyTree) -> PyTree:
            state = make(*arguments)
            if isinstance(state.sampler, Priorities):
                state = state.replace(sampler=state.sampler.replace(shards=spread.axes))
            return _stacked(cls(**vars(state), spread=spread))

        made: ShardedState = spread.run(own, [(argument, None) for argument in arguments], 0)
        return made

    @property
    def shards(self) -> int:
        return self.spread.count

    # A device's axis of shards has size 1, and `vmap` takes it off. After a reshape instead, XLA's CPU compiler would
    # copy every table of a state that also has an axis of seeds.

    def read(self, function: Callable[..., PyTree], arguments: Sequence[tuple[PyTree, Axis]], axis: Axis) -> PyTree:
        """`function(state, *arguments)` on each device, as in `Spread.run`. It gets that device's single state."""
        on_one = jax.vmap(function, (0, *[None] * len(arguments)))
        return self.spread.run(lambda *given: _single(on_one(*given)), [(self, 0), *arguments], axis)

    def written(self, function: Callable[..., PyTree], arguments: tuple[PyTree, ...] = (), axis: Axis = None) -> Self:
        """The state after `function(state, *arguments)` on each device."""
        on_one = jax.vmap(function, (0, *[None] * len(arguments)))
        after: Self = self.spread.run(on_one, [(self, 0), *((argument, axis) for argument in arguments)], 0)
        return after

    def each(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        axes = len(self.batch_shape)
        return self.spread.run(over_batch(function, axes), [(x, axes - 1) for x in (self, *arguments)], axes - 1)

    def _describe(self) -> str:
        (_, name), (_, capacity) = self.whole_settings[:2]
        facts = f"shards={self.shards}", f"capacity={capacity}", *["donated"] * is_donated(self)
        return describe(self, name, *facts, shown=self.store.spec())


def with_shardings(tree: PyTree) -> PyTree:
    """Tells the abstract leaves of sharded states where they lie, which `jax.eval_shape` has forgotten."""

    def placed(state: Any) -> Any:
        if not isinstance(state, ShardedState):
            return state
        sharding = state.spread.sharding(len(state.batch_shape) - 1)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) if _is_unplaced(x) else x, state
        )

    return jax.tree.map(placed, tree, is_leaf=lambda node: isinstance(node, ShardedState))


def _is_unplaced(leaf: object) -> bool:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return False
    return leaf.sharding is None or isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh)


def _single(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[1:]), tree)


def _stacked(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(1, *leaf.shape), tree)
