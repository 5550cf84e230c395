"""A new kind of buffer, of any pytree over time and environments, is right with only its rule, store and read."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.base.settings import Static, compiled
from jaxreplay.base.validation import entry_spec
from jaxreplay.items.rule import Rule
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.layout import for_platform
from jaxreplay.storage.ring import Ring


@dataclasses.dataclass(frozen=True)
class PairBuffer(jxr.Buffer):
    """An item is two consecutive entries of one environment."""

    capacity: int
    num_envs: int | None = None
    sampler: jxr.Uniform = jxr.Uniform()
    min_size: int = 1

    def init(self, example):
        return self._init(spec=Static.of(entry_spec(example)), layout=for_platform())

    @property
    def _rule(self):
        return Rule(length=2, stride=1, boundary="cross")

    @compiled
    def _init(self, *, spec, layout):
        ring = Ring.empty(envs := self.num_envs or 1, self.capacity // envs)
        return self._state_around(Entries.empty(ring, spec.tree(), layout, has_time=True), layout)

    def _read(self, state, chosen):
        return chosen.batch.replace(data=state.store.read(state.store.ring.run(chosen.start, 2)))


BUFFER = PairBuffer(8, num_envs=2)
STEPS = np.array([[1, 11], [2, 12], [3, 13], [4, 14], [5, 15]])


def test_it_is_full_when_every_environment_is_and_keeps_them_apart():
    replay = jxr.Stateful(BUFFER)
    for time, step in enumerate(STEPS):
        replay.add(step, mask=[True, time > 0])
        assert replay.is_full() == (time == 4)  # the first environment is full one step earlier
    replay.extend(STEPS[:1] + 5)
    pairs = np.moveaxis(np.asarray(replay.newest(3).data), 1, 0)
    assert pairs.tolist() == [[[3, 4], [4, 5], [5, 6]], [[13, 14], [14, 15], [15, 16]]]
    assert "PairBuffer, size=6" in repr(replay)


@pytest.mark.parametrize(
    ("buffer", "method", "data", "expected"),
    [
        (BUFFER, "extend", STEPS.T, r"\[T, 2\] for num_envs=2, got shape \(2, 5\)"),
        (BUFFER, "extend", STEPS[0], r"\[T, 2\]"),
        (BUFFER, "add", STEPS, r"\[2\]"),
        (PairBuffer(8), "extend", STEPS.T, r"\[T\] for num_envs=None"),
    ],
)
def test_other_axes_are_refused(buffer, method, data, expected):
    with pytest.raises(ValueError, match=f"data: expected shape {expected}"):
        jax.eval_shape(getattr(buffer, method), jax.eval_shape(buffer.init, 0), data)


def test_convert_does_not_interleave_its_environments():
    items = jxr.ItemBuffer(8)
    for source, target, name in [(BUFFER, PairBuffer(8), "source"), (items, BUFFER, "target")]:
        with pytest.raises(TypeError, match=f"{name}: a PairBuffer keeps consecutive steps"):
            jxr.convert(source.init(0), source, target)
