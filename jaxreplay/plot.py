"""Pictures of what a buffer holds. They need matplotlib, which the `plot` extra installs.

Both read only flags and priorities, never observations, and bin what is too many to draw one by one.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxreplay import (
    Buffer,
    BufferState,
    EpisodeBuffer,
    ItemBuffer,
    RankedBuffer,
    RankedState,
    Reservoir,
    ReservoirState,
    RolloutBuffer,
    RolloutState,
    SequenceBuffer,
    TrajectoryBuffer,
    TransitionBuffer,
)
from jaxreplay.base.settings import is_concrete

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator
    from matplotlib.transforms import ScaledTranslation
except ImportError as error:
    raise ImportError(
        "jaxreplay.plot needs matplotlib. Install it, or install jaxreplay with its plot extra: pip install '.[plot]'."
    ) from error

__all__ = ["fill", "priorities"]

_Array = npt.NDArray[Any]

_Stream = TransitionBuffer | SequenceBuffer | EpisodeBuffer
_Held = Buffer | RolloutBuffer | Reservoir | RankedBuffer
_State = BufferState | RolloutState | ReservoirState | RankedState
_EMPTY, _HELD, _TERMINATED, _TRUNCATED = range(4)
_PALE, _BLUE, _RED = "#b7d3ec", "#08519c", "#d55e00"
_MOST_PIXELS = 256, 512  # environments, steps
_MOST_MARKERS, _MOST_MARKERS_PER_ENV = 1000, 100
# With more episode ends than markers, the ends are counted in the cells of a grid.
_MOST_CELLS = 8, 48  # environments, steps
_MARKER_AREA = 36.0  # in points squared
_BINS = 60


def fill(buffer: _Held, state: _State, *, ax: Axes | None = None) -> Axes:
    """Draws how full each environment is, and where its episodes end.

    Each environment is a band with its oldest step on the left; a rollout's cells stay in their places.
    In a buffer of `Transition`s, terminated and truncated steps are marked, and one with both counts as terminated.
    When ends are too many to tell apart they are counted on a grid, and a marker's area shows its cell's count.

    Args:
        buffer: Any buffer.
        state: One concrete state of it. For `replay = Stateful(buffer)`, that is `replay.state`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes. How the picture is made of artists may change between releases.

    Examples:
        >>> import jax.numpy as jnp, matplotlib.pyplot as plt, jaxreplay as jxr
        >>> from jaxreplay.plot import fill
        >>> buffer, obs = jxr.TransitionBuffer(8), jnp.arange(5)
        >>> state = buffer.init(jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
        >>> steps = jxr.Transition(obs, obs, obs, obs + 1, terminated=obs == 1, truncated=obs == 3)
        >>> ax = fill(buffer, buffer.extend(state, steps))
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['5 of 8 held', '1 terminated', '1 truncated']
        >>> plt.close(ax.figure)
    """
    slots = _read(_slots, buffer, state)
    envs, steps = slots.shape
    ax = _axes(ax, height=min(1.6 + 0.3 * envs, 4.0))

    held, env_edges, step_edges = _count(slots != _EMPTY, _MOST_PIXELS)
    ax.imshow(
        held / np.outer(np.diff(env_edges), np.diff(step_edges)),
        cmap=LinearSegmentedColormap.from_list("held", ["white", _PALE]),
        vmin=0,
        vmax=1,
        extent=(-0.5, steps - 0.5, envs - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    if envs <= 32:
        ax.hlines(np.arange(1, envs) - 0.5, -0.5, steps - 0.5, color="white")
    handles: list[Any] = [Patch(color=_PALE, label=f"{held.sum():,} of {slots.size:,} held")]
    if isinstance(buffer, _Stream):
        ends, binned = _mark_ends(ax, slots)
        handles += ends
        ax.set_xlabel("steps, oldest first" + binned * " (ends are binned: area shows how many)")
    else:
        labels = {RolloutBuffer: "step", TrajectoryBuffer: "steps, oldest first", ItemBuffer: "entries, oldest first"}
        ax.set_xlabel(labels.get(type(buffer), "entries"))

    ax.set_xlim(-0.5, steps - 0.5)
    ax.set_ylim(envs - 0.5, -0.5)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if getattr(buffer, "num_envs", None) is None:
        ax.set_yticks([])
    else:
        ax.set_ylabel("environment")
    _legend(ax, handles)
    return ax


def priorities(buffer: Buffer, state: BufferState, *, ax: Axes | None = None) -> Axes:
    """Draws how the items that can be sampled are spread over priorities, and how the sampler's draws are.

    Bars give the share of the items in each bin of a logarithmic axis, and a line the probability that a
    draw falls there. Priorities of exactly 0 get a bar of their own. Under `Uniform` all priorities are 1.

    Args:
        buffer: Any buffer that has a `sampler`.
        state: One concrete state of it. For `replay = Stateful(buffer)`, that is `replay.state`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes. How the picture is made of artists may change between releases.

    Examples:
        >>> import jax.numpy as jnp, matplotlib.pyplot as plt, jaxreplay as jxr
        >>> from jaxreplay.plot import priorities
        >>> buffer = jxr.ItemBuffer(8, sampler=jxr.Prioritized())
        >>> ax = priorities(buffer, buffer.extend(buffer.init(0), jnp.arange(4), priorities=[0.1, 0.1, 0.1, -5.0]))
        >>> [float(bar.get_height()) for bar in ax.containers[0]]
        [0.75, 0.25]
        >>> plt.close(ax.figure)
    """
    if isinstance(buffer, RolloutBuffer | Reservoir | RankedBuffer):
        raise TypeError(f"buffer: expected one with a sampler, got a {type(buffer).__name__}, which has no priorities.")
    offered, values, chances = _read(_items, buffer, state)
    values, chances = values[offered], chances[offered]
    ax = _axes(ax, height=3.0)

    zero = values == 0
    edges = _log_edges(values[~zero])
    items, draws = (np.histogram(values, edges, weights=weights)[0] for weights in (None, chances.astype(float)))
    if zero.any():
        # The axis is linear below the first bin. The bar for 0 stands there, as wide as the others.
        gap = math.log10(edges[-1] / edges[0]) / 8
        ax.set_xscale("symlog", linthresh=edges[0], linscale=0.9 * gap)
        powers = np.arange(math.ceil(math.log10(edges[0])), math.log10(edges[-1]))
        ax.set_xticks([0, *10.0 ** powers[:: math.ceil(len(powers) / 8)]])
        half = edges[0] * math.log10(edges[1] / edges[0]) / gap / 2
        edges = np.r_[-half, half, edges]
        items, draws = np.r_[zero.sum(), 0, items], np.r_[chances[zero].sum(dtype=float), 0, draws]
        ax.set_xlim(-4 * half, edges[-1])
    else:
        ax.set_xscale("log")
        ax.set_xlim(edges[0], edges[-1])

    some = items > 0
    ax.bar(edges[:-1][some], items[some] / values.size, np.diff(edges)[some], align="edge", color=_PALE)
    line = ax.stairs(draws, edges, color=_BLUE, linewidth=1.2, label="draws")
    if not draws.any():  # With any draws the axis is left to scale itself, so that several plots can share it.
        ax.set_ylim(0, 1.05)
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    ax.set(xlabel="priority", ylabel="share")
    _legend(ax, [Patch(color=_PALE, label=f"{values.size:,} on offer"), line])
    return ax


# These two are compiled so that XLA skips reading the stored data that they do not return, such as observations.
@jax.jit
def _slots(buffer: Any, state: Any) -> jax.Array:
    """`[E, steps]`: whether each slot is empty, holds a step, or holds one that ends an episode."""
    if isinstance(buffer, _Stream):
        steps = buffer.history(state)
        kind = jnp.where(steps.data.terminated, _TERMINATED, jnp.where(steps.data.truncated, _TRUNCATED, _HELD))
        slots = jnp.where(steps.valid, kind, _EMPTY)
    else:
        rows = buffer.history(state) if isinstance(buffer, TrajectoryBuffer) else buffer.get_all(state)
        slots = jnp.where(rows.valid, _HELD, _EMPTY)
    return slots.astype(jnp.uint8).reshape(len(slots), -1).T


@jax.jit
def _items(buffer: Buffer, state: BufferState) -> tuple[jax.Array, jax.Array, jax.Array]:
    items = buffer.get_all(state)
    return items.valid, items.priorities, items.probabilities


def _read(reader: Callable[[Any, Any], Any], buffer: Any, state: Any) -> Any:
    """What `reader` gives for one concrete state, on the host."""
    if not isinstance(buffer, _Held):
        raise TypeError(
            f"buffer: expected a buffer such as ItemBuffer(1000), got {type(buffer).__name__}. Pass the buffer "
            "and then its state; for replay = Stateful(buffer), that is replay.state."
        )
    if not isinstance(state, _State):
        raise TypeError(
            f"state: expected the state that init returned, got {type(state).__name__}. For replay = "
            "Stateful(buffer), pass replay.state, which is None until the first add."
        )
    if not is_concrete(state) or not is_concrete(result := reader(buffer, state)):
        raise TypeError(
            "state: expected concrete values, got traced or abstract ones. "
            "Return the state from jit, scan or vmap, and plot it outside."
        )
    return jax.device_get(result)


def _axes(ax: Axes | None, height: float) -> Axes:
    if ax is None:
        return plt.subplots(figsize=(8, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax: expected one matplotlib Axes or None, got {type(ax).__name__}.")
    return ax


def _legend(ax: Axes, handles: list[Any]) -> None:
    """Puts the legend under the axes, where it hides no data, if the figure's layout can make room there."""
    figure: Any = ax.figure
    if figure.figure.get_layout_engine() is None:
        ax.legend(handles=handles, loc="upper right")
        return
    below = ax.transAxes + ScaledTranslation(0, -0.42, ax.figure.dpi_scale_trans)  # inches, past the label
    ax.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=3, frameon=False
    )


def _count(flags: _Array, most: tuple[int, int]) -> tuple[_Array, _Array, _Array]:
    """How many of `[E, steps]` flags are set in each cell of a grid of at most `most`, and the cells' edges."""
    env_edges, step_edges = (
        np.arange(min(size, limit) + 1) * size // min(size, limit)
        for size, limit in zip(flags.shape, most, strict=True)
    )
    counts = np.empty((len(env_edges) - 1, len(step_edges) - 1), np.int64)
    for band, row in zip(np.split(flags, env_edges[1:-1]), counts, strict=True):
        row[:] = np.add.reduceat(band.sum(0, np.int32), step_edges[:-1])
    return counts, env_edges, step_edges


def _mark_ends(ax: Axes, slots: _Array) -> tuple[list[Any], bool]:
    """Marks the terminated and truncated steps. Returns a legend's handles, and whether it binned them."""
    kinds = ("terminated", _TERMINATED, "X", _RED, -0.2), ("truncated", _TRUNCATED, "o", _BLUE, 0.2)
    grids = [_count(slots == kind[1], _MOST_CELLS) for kind in kinds]
    total, largest = sum(counts.sum() for counts, *_ in grids), max(counts.max() for counts, *_ in grids)
    binned = total > _MOST_MARKERS or np.count_nonzero(slots > _HELD, axis=1).max() > _MOST_MARKERS_PER_ENV
    handles = []
    for (name, code, marker, color, shift), (counts, env_edges, step_edges) in zip(kinds, grids, strict=True):
        x: _Array
        y: _Array
        if not binned:
            y, x = np.nonzero(slots == code)
            area = np.full(len(x), _MARKER_AREA * min(1, 250 / max(total, 1)))
        else:  # the two kinds of one cell stand one above the other
            band, column = np.nonzero(counts)
            y = env_edges[band] - 0.5 + (0.5 + shift) * np.diff(env_edges)[band]
            x = step_edges[column] - 0.5 + 0.5 * np.diff(step_edges)[column]
            area = _MARKER_AREA * counts[band, column] / largest
        label = f"{counts.sum():,} {name}"
        ax.scatter(x, y, area, color, marker=marker, linewidths=0, label=name)
        handles.append(Line2D([], [], linestyle="", marker=marker, color=color, markeredgewidth=0, label=label))
    return handles, bool(binned)


def _log_edges(values: _Array) -> _Array:
    """Bins for positive values, over whole decades. Each power of ten is at the middle of one."""
    low, high = (math.log10(values.min()), math.log10(values.max())) if values.size else (0, 0)
    first, last = math.ceil(low) - 1, math.floor(high) + 1
    per_decade = max(_BINS // (last - first), 1)
    return 10.0 ** ((np.arange(first * per_decade, last * per_decade + 2) - 0.5) / per_decade)
