"""Parameters, running statistics, normalizers, traces, optimizers and spaces."""

from jaxreplay.transforms.frame_stack import FrameStack, FrameStackState
from jaxreplay.transforms.normalizers import MinMaxNormalizer, StandardNormalizer
from jaxreplay.transforms.optimizers import (
    ClippedGrads,
    adam_optimizer,
    adaptive_optimizer,
    clip_grad_norms,
    sgd_optimizer,
)
from jaxreplay.transforms.parameters import DecayParameter, LinearParameter, Parameter, ParameterState
from jaxreplay.transforms.rewards import (
    EpisodeStats,
    EpisodeTracker,
    EpisodeTrackerState,
    RewardNormalizer,
    RewardNormalizerState,
)
from jaxreplay.transforms.spaces import Box, Discrete
from jaxreplay.transforms.statistics import (
    AveragedWindowState,
    ExpWeightedAverageState,
    RunningAveragedWindow,
    RunningExpWeightedAverage,
    RunningStandardization,
    StandardizationState,
)
from jaxreplay.transforms.traces import EligibilityTrace
from jaxreplay.transforms.variance import VarianceParameter, VarianceParameterState

__all__ = [
    "AveragedWindowState",
    "Box",
    "ClippedGrads",
    "DecayParameter",
    "Discrete",
    "EligibilityTrace",
    "EpisodeStats",
    "EpisodeTracker",
    "EpisodeTrackerState",
    "ExpWeightedAverageState",
    "FrameStack",
    "FrameStackState",
    "LinearParameter",
    "MinMaxNormalizer",
    "Parameter",
    "ParameterState",
    "RewardNormalizer",
    "RewardNormalizerState",
    "RunningAveragedWindow",
    "RunningExpWeightedAverage",
    "RunningStandardization",
    "StandardNormalizer",
    "StandardizationState",
    "VarianceParameter",
    "VarianceParameterState",
    "adam_optimizer",
    "adaptive_optimizer",
    "clip_grad_norms",
    "sgd_optimizer",
]
