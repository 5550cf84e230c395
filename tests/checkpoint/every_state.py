"""One small state of every kind, with known contents. `tests/data/format-1` and `format-2` are `build()`, saved."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from tests.buffers.support import filled, steps

OBS = np.arange(1, 15).reshape(7, 2)
DATA = steps(OBS, next_obs=OBS + 2, terminated=OBS == 5, truncated=np.isin(OBS, [4, 10]))
ITEM = {"half": np.zeros((2, 2), jnp.bfloat16), "nothing": np.zeros(0, np.float32)}
OBJECTS = {
    "item": jxr.ItemBuffer(3, sampler=jxr.Prioritized(1.0, 1.0, 0.0, max_over="buffer")),
    "transition": jxr.TransitionBuffer(
        12, n_step=2, gamma=0.5, num_envs=2, frame_stack=2, compact=True, sampler=jxr.Prioritized(1.0, 1.0, 0.0)
    ),
    "sequence": jxr.SequenceBuffer(10, 3, stride=2, num_envs=2),
    "episode": jxr.EpisodeBuffer(12, 4, num_envs=2),
    "rollout": jxr.RolloutBuffer(2, num_envs=2),
    "linear": jxr.LinearParameter(1.0, 0.0, 4),
    "variance": jxr.VarianceParameter(0.5, increasing=True),
    "windowed": jxr.VarianceParameter(0.5, increasing=True, window=2),
    "standard": jxr.RunningStandardization(prior_count=0),
    "exponential": jxr.RunningExpWeightedAverage(0.5),
    "window": jxr.RunningAveragedWindow(2),
    "rewards": jxr.RewardNormalizer(0.5, num_envs=2, prior_count=0),
    "tracker": jxr.EpisodeTracker(num_envs=2),
    "stack": jxr.FrameStack(2),
    "trace": jxr.EligibilityTrace((2,)),
}


def build():
    o, pair = OBJECTS, np.float32([1, 5])
    items = {"half": np.arange(16.0).reshape(4, 2, 2), "nothing": np.zeros((4, 0))}
    states = {
        "item": o["item"].add(o["item"].init(ITEM), items, priorities=[9, 1, 2, 5]),
        "transition": filled(o["transition"], DATA, priorities=OBS),
        "sequence": filled(o["sequence"], DATA),
        "episode": filled(o["episode"], DATA),
        "rollout": o["rollout"].add_at(o["rollout"].init(0), 7, 1, 0),
        "linear": o["linear"].update(o["linear"].init()),
        "stack": o["stack"].update(o["stack"].init(1), 2, reset=False),
        "trace": o["trace"].update(o["trace"].init(), 1),
        "key": jax.random.key(5),
    }
    states |= {name: o[name].update(o[name].init(), target=3.0) for name in ("variance", "windowed")}
    states |= {name: o[name].update(o[name].init(0.0), pair) for name in ("standard", "exponential", "window")}
    return states | {name: o[name].update(o[name].init(0.0), pair, done=[0, 1]) for name in ("rewards", "tracker")}
