"""A small stream buffer inside a large one, so that a list model of a few steps can check a tall tree."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

SLOTS = 90_001  # from 80,001 on, a tree stores three levels


class Sparse:
    """Has the methods of `small`, on a buffer with thousands more environments that never take a step.

    The environments that do step lie where the tree's nodes meet: at slot 16^4, at the very end and at the start.
    """

    def __init__(self, small):
        rows = -(-small.capacity // small.num_envs)
        num_envs = -(-SLOTS // rows)
        self.large = dataclasses.replace(small, capacity=rows * num_envs, num_envs=num_envs)
        self.used = np.array([16**4 // rows, num_envs - 1, 0][: small.num_envs])

    def __getattr__(self, name):
        return getattr(self.large, name)

    def add(self, state, data, **options):
        data, options = self._spread((data, options), axis=0)
        return self.large.add(state, data, **options)

    def extend(self, state, data, **options):
        data, options = self._spread((data, options), axis=1)
        return self.large.extend(state, data, **options)

    def end_episodes(self, state, mask):
        everyone = np.zeros(self.large.num_envs, bool)
        everyone[self.used] = mask
        return self.large.end_episodes(state, everyone)

    def get_all(self, state):
        return self.large.get_all(state)[:, self.used]

    def history(self, state):
        return self.large.history(state)[:, self.used]

    def _spread(self, tree, axis):
        """Zeros for the other environments, so a mask leaves them out."""

        def spread(leaf):
            zeros = jnp.zeros((*leaf.shape[:axis], self.large.num_envs, *leaf.shape[axis + 1 :]), leaf.dtype)
            return zeros.at[(slice(None),) * axis + (self.used,)].set(leaf)

        return jax.tree.map(spread, tree)
