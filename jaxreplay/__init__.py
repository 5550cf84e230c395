"""Functional replay and returns for reinforcement learning in JAX.

Public are the names in `__all__`: here, in `jaxreplay.datasets` and `jaxreplay.plot`, and in the modules of
`jaxreplay.interop` that have no underscore. Every other module is private, and so are the fields of a buffer's or
transform's state.
"""

from jaxreplay import released
from jaxreplay.base.step import Transition
from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.episode import EpisodeBatch, EpisodeBuffer, StepBatch
from jaxreplay.buffers.goals import Goals
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.minibatches import minibatches
from jaxreplay.buffers.mixture import Mixture
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.queue import Queue
from jaxreplay.buffers.ranked import RankedBuffer
from jaxreplay.buffers.reservoir import Reservoir
from jaxreplay.buffers.rollout import RolloutBuffer
from jaxreplay.buffers.sequence import SequenceBatch, SequenceBuffer
from jaxreplay.buffers.trajectory import TrajectoryBuffer
from jaxreplay.buffers.transition import TransitionBatch, TransitionBuffer
from jaxreplay.checkpoint.files import save_object
from jaxreplay.checkpoint.loading import load
from jaxreplay.checkpoint.saving import save
from jaxreplay.disk.on_disk import OnDisk
from jaxreplay.envs.auto_reset import AutoReset, AutoResetState
from jaxreplay.host.stateful import Stateful
from jaxreplay.inspection.in_place import check_in_place
from jaxreplay.reading.around import Extent
from jaxreplay.reading.windows import Window
from jaxreplay.returns.advantages import Estimate, gae, monte_carlo_advantage, td_advantage, vtrace
from jaxreplay.returns.groups import group_advantages, sequence_priorities
from jaxreplay.returns.rescaling import signed_hyperbolic, signed_parabolic, symexp, symlog
from jaxreplay.returns.sums import discounted_returns, episode_totals
from jaxreplay.returns.targets import lambda_returns, n_step_returns, retrace
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.sharded.buffer import Sharded
from jaxreplay.states.buffer_states import BufferState, QueueState, RolloutState
from jaxreplay.states.sharded_states import ShardedState
from jaxreplay.states.slot_states import RankedState, ReservoirState
from jaxreplay.transfer.conversion import convert
from jaxreplay.transforms.averages import (
    AveragedWindowState,
    ExpWeightedAverageState,
    RunningAveragedWindow,
    RunningExpWeightedAverage,
)
from jaxreplay.transforms.episode_tracker import EpisodeStats, EpisodeTracker, EpisodeTrackerState
from jaxreplay.transforms.frame_stack import FrameStack, FrameStackState
from jaxreplay.transforms.hl_gauss import HLGauss
from jaxreplay.transforms.normalizers import MinMaxNormalizer, StandardNormalizer
from jaxreplay.transforms.optimizers import (
    ClippedGrads,
    adam_optimizer,
    adaptive_optimizer,
    clip_grad_norms,
    sgd_optimizer,
)
from jaxreplay.transforms.parameters import DecayParameter, LinearParameter, Parameter, ParameterState
from jaxreplay.transforms.percentiles import PercentileScale, PercentileScaleState
from jaxreplay.transforms.rewards import RewardNormalizer, RewardNormalizerState
from jaxreplay.transforms.spaces import Box, Discrete
from jaxreplay.transforms.statistics import RunningStandardization, StandardizationState
from jaxreplay.transforms.traces import EligibilityTrace
from jaxreplay.transforms.two_hot import TwoHot
from jaxreplay.transforms.variance import VarianceParameter, VarianceParameterState

__version__ = "0.3.0"

released.install()

__all__ = [
    "AutoReset",
    "AutoResetState",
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
    "Extent",
    "FrameStack",
    "FrameStackState",
    "Goals",
    "HLGauss",
    "ItemBuffer",
    "LinearParameter",
    "MinMaxNormalizer",
    "Mixture",
    "NotEnoughData",
    "OnDisk",
    "Parameter",
    "ParameterState",
    "PercentileScale",
    "PercentileScaleState",
    "Prioritized",
    "Queue",
    "QueueState",
    "RankedBuffer",
    "RankedState",
    "Reservoir",
    "ReservoirState",
    "RewardNormalizer",
    "RewardNormalizerState",
    "RolloutBuffer",
    "RolloutState",
    "RunningAveragedWindow",
    "RunningExpWeightedAverage",
    "RunningStandardization",
    "SequenceBatch",
    "SequenceBuffer",
    "Sharded",
    "ShardedState",
    "StandardNormalizer",
    "StandardizationState",
    "Stateful",
    "StepBatch",
    "TrajectoryBuffer",
    "Transition",
    "TransitionBatch",
    "TransitionBuffer",
    "TwoHot",
    "Uniform",
    "VarianceParameter",
    "VarianceParameterState",
    "Window",
    "adam_optimizer",
    "adaptive_optimizer",
    "check_in_place",
    "clip_grad_norms",
    "convert",
    "discounted_returns",
    "episode_totals",
    "gae",
    "group_advantages",
    "lambda_returns",
    "load",
    "minibatches",
    "monte_carlo_advantage",
    "n_step_returns",
    "retrace",
    "save",
    "save_object",
    "sequence_priorities",
    "sgd_optimizer",
    "signed_hyperbolic",
    "signed_parabolic",
    "symexp",
    "symlog",
    "td_advantage",
    "vtrace",
]
