"""A buffer that keeps its own state and key, for Python loops."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.buffers.batch import NotEnoughData
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.rollout import RolloutBuffer
from jaxreplay.interop import checkpoint, directory, file_format
from jaxreplay.interop.files import PathLike
from jaxreplay.settings import Scalar, check_size, compiled, is_concrete
from jaxreplay.validation import PyTree, as_array, spec_of


class Stateful:
    """Every method of a buffer, less `state` and `key`. Each compiles once, and writes are in place.

    The first `add` or `extend` allocates the store for data like its own. For an `ItemBuffer`, that
    `add` is taken as one item and that `extend` as many along one axis. A call raises whatever the
    buffer's would on a concrete state, and then has changed nothing. It is not for use under `jit`,
    where a call raises `TypeError`.

    Args:
        buffer: Any buffer.
        seed: Of the draws.
        device: Where the state lives; JAX's default device if None.

    Examples:
        >>> import jaxreplay as jxr, numpy as np
        >>> replay = Stateful(jxr.ItemBuffer(100))
        >>> for step in range(3):
        ...     replay.add({"obs": np.full(2, step)})
        >>> len(replay), replay.sample(5).data["obs"].shape
        (3, (5, 2))
    """

    def __init__(self, buffer: Buffer[Any] | RolloutBuffer, *, seed: int = 0, device: Any = None) -> None:
        if not isinstance(buffer, Buffer | RolloutBuffer):
            raise TypeError(f"buffer: expected a buffer such as ItemBuffer(1000), got {buffer!r}.")
        check_size("seed", seed, 0)
        self._buffer: Any = buffer
        self._device, self._state = device, None
        self._key = jax.device_put(jax.random.key(seed), device)

    @property
    def state(self) -> Any:
        """The buffer's state, or None before it is allocated. The next write donates it: copy what you keep."""
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._buffer._check(state)
        self._state = _untraced(self._placed(state))

    def __len__(self) -> int:
        return int(self.size())

    def __repr__(self) -> str:
        return f"Stateful({self._buffer if self._state is None else self._state!r})"

    def init(self, example: PyTree) -> None:
        """Allocates an empty store for data like `example`, in place of any other."""
        self._state = self._allocate(example)

    def add(self, data: PyTree, *, mask: Any = None, priorities: Any = None) -> None:
        """The buffer's `add`."""
        state = self._state_for(data, len(self._buffer._env_shape))
        if not isinstance(self._buffer, RolloutBuffer):
            self._write("_write", state, self._buffer._accept(state, data, mask, priorities, many=False))
        elif priorities is None:
            self._write("_write", state, self._buffer._accept(state, data, mask))
        else:
            raise TypeError("priorities: a RolloutBuffer has none.")

    def extend(self, data: PyTree, *, mask: Any = None, priorities: Any = None) -> None:
        """The buffer's `extend`. It compiles once for each number of steps."""
        self._method("extend")
        state = self._state_for(data, len(self._buffer._env_shape) + 1)
        self._write("_write", state, self._buffer._accept(state, data, mask, priorities, many=True))

    def add_at(self, data: PyTree, step: Any, env: Any = None) -> None:
        """`RolloutBuffer.add_at`."""
        self._method("add_at")
        axes = as_array("step", step).ndim
        axes = axes + len(self._buffer._env_shape) if env is None else max(axes, as_array("env", env).ndim)
        state = self._state_for(data, axes)
        self._write("_write", state, self._buffer._accept_at(state, data, step, env))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """The buffer's `update_priorities`."""
        self._method("update_priorities")
        arguments = self._buffer._accept_update(self._allocated(), ids, priorities)
        if self.state.sampler is not None:
            self._write("_update", self._state, arguments)

    def end_episodes(self, mask: Any = None) -> None:
        """The buffer's `end_episodes`."""
        self._method("end_episodes")
        mask = self._buffer._accept_ends(mask)
        if self._state is not None:
            self._write("_end_episodes", self._state, (mask,))

    def clear(self) -> None:
        """The buffer's `clear`."""
        if self._state is not None:
            self._write("clear", self._state, ())

    def sample(
        self,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: int | None = None,
    ) -> Any:
        """The buffer's `sample`, with a fresh key."""
        return self._draw("sample", batch_size, beta=beta, replace=replace, recent=recent)

    def sample_steps(self, batch_size: int | tuple[int, int], *, recent: int | None = None) -> Any:
        """`EpisodeBuffer.sample_steps`, with a fresh key."""
        return self._draw("sample_steps", batch_size, recent=recent)

    def get(self, ids: Any) -> Any:
        """The buffer's `get`."""
        return self._read("get", self._placed(ids))

    def newest(self, n: int) -> Any:
        """The buffer's `newest`."""
        return self._read("newest", n)

    def get_all(self) -> Any:
        """The buffer's `get_all`."""
        return self._read("get_all")

    def history(self) -> Any:
        """The buffer's `history`."""
        return self._read("history")

    def summary(self) -> Any:
        """`EpisodeBuffer.summary`."""
        counts, means = dict.fromkeys(["episodes", "steps", "splits"], 0), {"mean_total": 0.0, "mean_length": 0.0}
        return self._ask("summary", counts | means)

    def size(self) -> Any:
        """The buffer's `size`; `len` gives it as an int."""
        return self._ask("size", 0)

    def can_sample(self) -> Any:
        """The buffer's `can_sample`."""
        return self._ask("can_sample", False)

    def is_full(self) -> Any:
        """The buffer's `is_full`."""
        return self._ask("is_full", False)

    def max_priority(self) -> Any:
        """The buffer's `max_priority`."""
        return self._ask("max_priority", 1.0)

    def dropped(self) -> Any:
        """`RolloutBuffer.dropped`."""
        return self._ask("dropped", 0)

    def save(self, path: PathLike) -> None:
        """Saves the state as `jaxreplay.save` does, and the key with it."""
        key = {"data": jax.random.key_data(self._key).tolist(), "impl": str(jax.random.key_impl(self._key))}
        checkpoint.save_with_notes(path, self._allocated(), {"key": key})

    def load(self, path: PathLike) -> None:
        """Continues from what `save` wrote, or from a bare state that `jaxreplay.save` wrote.

        Before anything is allocated, the file gives the data's structure if that is arrays in a
        `Transition`, dicts, lists or tuples. For other containers, call `init` first.
        """
        manifest = directory.read_manifest(path)
        if "" not in manifest["states"]:
            raise ValueError(
                f"{path} holds a pytree, not the bare state of one buffer. Use jaxreplay.load, then set .state."
            )
        like = self._state
        if like is None:
            like = jax.eval_shape(self._buffer.init, file_format.decode_example(manifest["states"][""]["example"]))
        with jax.default_device(self._device):
            self.state = checkpoint.load(path, like)
        if key := manifest["notes"].get("key"):
            self._key = self._placed(jax.random.wrap_key_data(jnp.array(key["data"], jnp.uint32), impl=key["impl"]))

    def _method(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def _placed(self, tree: PyTree) -> PyTree:
        return tree if self._device is None else jax.device_put(tree, self._device)

    def _allocate(self, example: PyTree) -> Any:
        with jax.default_device(self._device):
            return _untraced(self._placed(self._buffer.init(example)))

    def _allocated(self) -> Any:
        if self._state is None:
            raise NotEnoughData("The buffer has 0 items and no store yet, and this call needs 1. Call add or init.")
        return self._state

    def _state_for(self, data: PyTree, leading_axes: int) -> Any:
        """The state, or a new one that is kept only if the call succeeds."""
        if self._state is not None:
            return self._state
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
        return self._allocate(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[leading_axes:], x.dtype), spec))

    def _write(self, name: str, state: Any, arguments: tuple[Any, ...]) -> None:
        arguments = self._placed(_untraced(arguments))  # under vmap, the call would donate before it is refused
        self._state = _untraced(_donating(self._buffer, name, state, *arguments))

    def _read(self, name: str, *arguments: Any, **options: Any) -> Any:
        return _untraced(self._method(name)(self._allocated(), *arguments, **options))

    def _draw(self, name: str, batch_size: Any, **options: Any) -> Any:
        following, key = _split(self._key)
        batch = self._read(name, key, batch_size, **options)
        self._key = following
        return batch

    def _ask(self, name: str, unallocated: Any) -> Any:
        self._method(name)
        return _untraced(jax.tree.map(jnp.asarray, unallocated)) if self._state is None else self._read(name)


def _untraced(result: PyTree) -> PyTree:
    """A trace would keep today's state and key for good, and so return the same batch at every call."""
    if not is_concrete(result):
        raise TypeError(
            "Stateful is for Python loops, and was called under jit or another trace. Call it outside and "
            "pass the batch in, or use the buffer's own methods with a state."
        )
    return result


@functools.partial(jax.jit, static_argnums=1, donate_argnums=2)
def _donating(buffer: Any, name: str, state: Any, *arguments: Any) -> Any:
    return getattr(buffer, name)(state, *arguments)


@compiled
def _split(key: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key))
