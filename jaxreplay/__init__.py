"""Functional replay and returns for reinforcement learning in JAX.

The names in `__all__` and the adapters in `jaxreplay.interop` are public. All else is private.
"""

from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.episode import EpisodeBatch, EpisodeBuffer, StepBatch
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.minibatches import minibatches
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.rollout import RolloutBuffer, RolloutState
from jaxreplay.buffers.sequence import SequenceBatch, SequenceBuffer
from jaxreplay.buffers.state import BufferState
from jaxreplay.buffers.transition import TransitionBatch, TransitionBuffer
from jaxreplay.interop.checkpoint import load, save
from jaxreplay.interop.directory import save_object
from jaxreplay.interop.in_place import check_in_place
from jaxreplay.interop.stateful import Stateful
from jaxreplay.returns import (
    Estimate,
    discounted_returns,
    episode_totals,
    gae,
    lambda_returns,
    monte_carlo_advantage,
    n_step_returns,
    retrace,
    td_advantage,
    vtrace,
)
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.transforms import (
    AveragedWindowState,
    Box,
    ClippedGrads,
    DecayParameter,
    Discrete,
    EligibilityTrace,
    EpisodeStats,
    EpisodeTracker,
    EpisodeTrackerState,
    ExpWeightedAverageState,
    FrameStack,
    FrameStackState,
    LinearParameter,
    MinMaxNormalizer,
    Parameter,
    ParameterState,
    RewardNormalizer,
    RewardNormalizerState,
    RunningAveragedWindow,
    RunningExpWeightedAverage,
    RunningStandardization,
    StandardizationState,
    StandardNormalizer,
    VarianceParameter,
    VarianceParameterState,
    adam_optimizer,
    adaptive_optimizer,
    clip_grad_norms,
    sgd_optimizer,
)
from jaxreplay.transition import Transition

__all__ = [
    "AveragedWindowState",
    "Batch",
    "Box",
    "Buffer",
    "BufferState",
    "ClippedGrads",
    "DecayParameter",
    "Discrete",
    "EligibilityTrace",
    "EpisodeBatch",
    "EpisodeBuffer",
    "EpisodeStats",
    "EpisodeTracker",
    "EpisodeTrackerState",
    "Estimate",
    "ExpWeightedAverageState",
    "FrameStack",
    "FrameStackState",
    "ItemBuffer",
    "LinearParameter",
    "MinMaxNormalizer",
    "NotEnoughData",
    "Parameter",
    "ParameterState",
    "Prioritized",
    "RewardNormalizer",
    "RewardNormalizerState",
    "RolloutBuffer",
    "RolloutState",
    "RunningAveragedWindow",
    "RunningExpWeightedAverage",
    "RunningStandardization",
    "SequenceBatch",
    "SequenceBuffer",
    "StandardNormalizer",
    "StandardizationState",
    "Stateful",
    "StepBatch",
    "Transition",
    "TransitionBatch",
    "TransitionBuffer",
    "Uniform",
    "VarianceParameter",
    "VarianceParameterState",
    "adam_optimizer",
    "adaptive_optimizer",
    "check_in_place",
    "clip_grad_norms",
    "discounted_returns",
    "episode_totals",
    "gae",
    "lambda_returns",
    "load",
    "minibatches",
    "monte_carlo_advantage",
    "n_step_returns",
    "retrace",
    "save",
    "save_object",
    "sgd_optimizer",
    "td_advantage",
    "vtrace",
]
