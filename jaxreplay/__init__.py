"""jaxreplay."""

from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.episode import EpisodeBatch, EpisodeBuffer, StepBatch
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.sequence import SequenceBatch, SequenceBuffer
from jaxreplay.buffers.state import BufferState
from jaxreplay.buffers.transition import TransitionBatch, TransitionBuffer
from jaxreplay.returns import *  # noqa: F403
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.transforms import *  # noqa: F403
from jaxreplay.transition import Transition
from jaxreplay.buffers.minibatches import minibatches
from jaxreplay.buffers.rollout import RolloutBuffer, RolloutState
from jaxreplay.interop.in_place import check_in_place
from jaxreplay.transforms.frame_stack import FrameStack, FrameStackState
