"""One object of every public class of settings, with arguments that are not the defaults.

Each `tests/data/settings-VERSION.pkl` was written by that release's `save_object`. It has the release's list under
"settings", and under "names" every public class and function, by the path under which it was imported.
"""

import operator

import jaxreplay as jxr


def of_0_2_0():
    sampler, rate = jxr.Prioritized(0.5, 0.25, 0.125, max_over="buffer"), jxr.LinearParameter(1.0, 0.5, 4, shape=(2,))
    stream = {"num_envs": 2, "frame_stack": 3, "frame_padding": "edge", "compact": True, "min_size": 2}
    statistics = {"min_rate": 0.25, "prior_count": 2.0}
    return [
        sampler,
        jxr.Uniform(),
        jxr.ItemBuffer(3, sampler=sampler, min_size=2),
        jxr.TransitionBuffer(64, n_step=3, gamma=0.5, horizon=2, sampler=sampler, **stream),
        jxr.SequenceBuffer(64, 3, stride=2, boundary="inside", **stream),
        jxr.EpisodeBuffer(64, 4, gamma=0.5, horizon=2, **stream),
        jxr.RolloutBuffer(2, num_envs=3),
        jxr.Queue(5),
        jxr.Mixture([jxr.ItemBuffer(4), jxr.ItemBuffer(2, sampler=sampler)], [0.25, 0.75]),
        jxr.AutoReset(operator.neg, operator.add, num_envs=2, max_steps=7, pool=4),
        rate,
        jxr.Parameter(1.0, min_value=0.5, max_value=2.0, shape=(2,)),
        jxr.DecayParameter(1.0, 0.5, min_value=0.25, max_value=2.0, shape=(2,)),
        jxr.VarianceParameter(0.5, increasing=False, window=2, exponential=True, min_value=0.25, tol=2.0, shape=(2,)),
        jxr.RunningStandardization(**statistics),
        jxr.RunningExpWeightedAverage(0.5),
        jxr.RunningAveragedWindow(2),
        jxr.StandardNormalizer(clip=5.0, **statistics),
        jxr.MinMaxNormalizer(jxr.Box(0, [1, 2]), clip=5.0, **statistics),
        jxr.RewardNormalizer(0.5, num_envs=2, clip=5.0, prior_count=2.0),
        jxr.EpisodeTracker(num_envs=2),
        jxr.PercentileScale(10.0, 90.0, rate=0.5, floor=2.0),
        jxr.TwoHot([-1.0, 0.0, 2.0]),
        jxr.FrameStack(2, padding="edge"),
        jxr.EligibilityTrace((2,), "accumulating"),
        jxr.Box(0, 255, (2,), "uint8"),
        jxr.Discrete(3),
    ]


def of_0_3_0():
    """It leaves out `Sharded`, whose mesh is pickled as that version of JAX chooses."""
    sampler = jxr.Prioritized(0.5)
    return [
        *of_0_2_0(),
        jxr.TrajectoryBuffer(64, 3, stride=2, boundary="inside", num_envs=2, sampler=sampler, min_size=2),
        jxr.Reservoir(3, min_size=2),
        jxr.RankedBuffer(3, temperature=0.5, staleness=0.25, min_size=2),
        jxr.HLGauss([-1.0, 0.0, 2.0], 0.5),
        jxr.RewardNormalizer(0.5, max_return=4.0),
    ]


BY_VERSION = {"0.2.0": of_0_2_0, "0.3.0": of_0_3_0}
