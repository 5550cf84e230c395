"""What every buffer has, whether or not it samples. `Stateful` allocates, adds and clears through this alone."""

import abc
from typing import Any, ClassVar

import jax

from jaxreplay.base.settings import Settings, Static, env_shape
from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.base.validation import spec_of
from jaxreplay.states.buffer_states import FixedSettings, State
from jaxreplay.states.compatibility import check_buffer_state
from jaxreplay.storage.layout import Layout
from jaxreplay.writing.write import Write


class AnyBuffer(Settings, abc.ABC):
    """A buffer prepares its own writes. Its public methods apply them at once, and `Stateful` applies them in place."""

    _state_type: ClassVar[type[State]]
    _note: ClassVar[str | None] = None  # the argument of `add` with which `_prepare_add` takes its data `Noted`, if any

    @abc.abstractmethod
    def _init(self, *, spec: Static, layout: Layout) -> State:
        """An empty state for checked data."""

    @abc.abstractmethod
    def _prepare_add(
        self, state: Any, data: PyTree, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
    ) -> Write:
        """Checks the arguments of `add`, or with `many` of `extend`, and returns their write."""

    @abc.abstractmethod
    def _prepare_clear(self) -> Write: ...

    @property
    def _add_reads_state(self) -> bool:
        """Whether `_prepare_add` looks at what the state holds. If not, it may be given an abstract state."""
        return True

    @property
    def _keeps_priorities(self) -> bool:
        """Whether a learner's number for each row of a batch changes the state."""
        return False

    @property
    def _env_shape(self) -> Shape:
        """The leading axes of one step."""
        return env_shape(getattr(self, "num_envs", None))

    @property
    def _fixed_settings(self) -> FixedSettings:
        return ("buffer", type(self).__name__), *self._fixed()

    def _check(self, state: Any) -> None:
        check_buffer_state(state, self._state_type, self)

    def _example_in(self, data: PyTree, *, many: bool) -> PyTree:
        """The example for `init`, from the data of a first `add` or `extend`."""
        return example_in(data.data if self._note else data, len(self._env_shape) + many)

    def _refuse_priorities(self, priorities: ArrayLike | None) -> None:
        if priorities is not None:
            raise TypeError(f"priorities: a {type(self).__name__} has none.")


def example_in(data: PyTree, leading_axes: int) -> PyTree:
    """The shapes and dtypes of one step of data that has so many leading axes."""
    spec = spec_of("data", data)
    if leading_axes and type(data) is list:
        raise TypeError(
            "data: a list is one pytree here, not a list of steps. Stack the steps along a leading axis, "
            "or call init(example) first if each step is a list."
        )
    for path, leaf in jax.tree_util.tree_leaves_with_path(spec):
        if leaf.ndim < leading_axes:
            raise ValueError(
                f"data{jax.tree_util.keystr(path)}: expected {leading_axes} leading axes for time and "
                f"environments, got shape {leaf.shape}. Stack every leaf alike."
            )
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[leading_axes:], leaf.dtype), spec)
