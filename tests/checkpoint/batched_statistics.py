"""Three of each running statistic, batched by `vmap`. `tests/data/format-1-statistics*` are `build()`, saved."""

import jax
import numpy as np

import jaxreplay as jxr

VALUES = np.random.default_rng(0).normal(size=(3, 9, 2, 3)).astype(np.float32)  # states, steps, environments, elements
OBJECTS = {
    "standard": jxr.RunningStandardization(),
    "exponential": jxr.RunningExpWeightedAverage(0.5),
    "window": jxr.RunningAveragedWindow(3),
    "rewards": jxr.RewardNormalizer(0.5, num_envs=2),
    "tracker": jxr.EpisodeTracker(num_envs=2),
    "variance": jxr.VarianceParameter(0.5, increasing=True, shape=3),
}


def step(states, x):
    o, tree, mask = OBJECTS, {"a": x, "b": x[:, 0]}, x[:, 1] > -0.5
    new = {name: o[name].update(states[name], tree, mask=mask) for name in ("standard", "exponential", "window")}
    new |= {name: o[name].update(states[name], x, done=~mask) for name in ("rewards", "tracker")}
    return new | {"variance": o["variance"].update(states["variance"], np.arange(3), target=x[0])}, None


@jax.jit
@jax.vmap
def go_on(states, values):
    return jax.lax.scan(step, states, values)[0]


def results(states, values):
    """The states after more values. A window's ring may be turned differently, so its mean stands for it."""
    states = go_on(states, values)
    return states | {"window": (OBJECTS["window"].mean(states["window"]), states["window"].dropped)}


def build():
    o, one = OBJECTS, np.ones(3, np.float32)
    states = {name: o[name].init({"a": one, "b": one[0]}) for name in ("standard", "exponential", "window")}
    states |= {name: o[name].init(one) for name in ("rewards", "tracker")} | {"variance": o["variance"].init()}
    return go_on(jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * 3), states), VALUES[:, :4])


LEAGUE = jxr.ItemBuffer(2)


def stored():
    """Two buffers that have wrapped, whose data is those states. `tests/data/format-1-stored-statistics` is this."""
    data = {"statistics": build(), "key": jax.random.split(jax.random.key(0), 3)}
    empty = LEAGUE.init(jax.tree.map(lambda leaf: leaf[0], data))
    return jax.jit(jax.vmap(lambda mask: LEAGUE.add(empty, data, mask=mask)))(np.array([[1, 1, 1], [0, 1, 0]]))
