"""Random integers below a traced bound: uniform, with and without replacement, and geometric."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.long_counts import LongCount
from jaxreplay.base.loops import repeat
from jaxreplay.base.scatters import scatter
from jaxreplay.base.types import Shape


def below(key: jax.Array, bound: jax.Array, shape: Shape) -> jax.Array:
    """Independent draws from `0 .. bound - 1`: 64 random bits as a fraction, times the bound.

    `jax.random.randint` is slower, and its bias grows with the bound to 25% near 2^30.
    """
    high, low = jnp.unstack(jax.random.bits(key, (2, *shape), jnp.uint32))
    bound = bound.astype(jnp.uint32)
    middle = high * bound
    carry = middle + _high_word(low, bound) < middle
    return (_high_word(high, bound) + carry.astype(jnp.uint32)).astype(jnp.int32)


def below_long(keys: jax.Array, bounds: LongCount) -> jax.Array:
    """For each of `[N]` bounds, a draw below it as in `below`. It is exact up to 2^30, and is 2^30 if it is larger.

    `keys` is `[N, 2]` words. Each bound is folded into its key, so draws below different bounds are independent.
    """

    def bits(key: jax.Array, bound: LongCount) -> jax.Array:
        # With `high` inverted, no key arises that a `split` or `fold_in` of the same key is likely to give the user.
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), ~bound.high)
        return jax.random.key_data(jax.random.fold_in(key, bound.low))

    (high, low), most = jnp.unstack(jax.vmap(bits)(keys, bounds), axis=1), np.uint32(2**30)
    # The upper 64 bits of a product of 64 by 64, from the four products of their halves.
    first = high * bounds.low + _high_word(low, bounds.low)
    second = first + low * bounds.high
    carries = (first < high * bounds.low).astype(jnp.uint32) + (second < first).astype(jnp.uint32)
    top = jnp.where(_high_word(high, bounds.high) > 0, most, high * bounds.high)
    parts = (jnp.minimum(part, most) for part in (top, _high_word(high, bounds.low), _high_word(low, bounds.high)))
    return jnp.minimum(sum(parts, carries), most).astype(jnp.int32)


def geometric(key: jax.Array, ratio: jax.Array, most: jax.Array, *, clip: bool) -> jax.Array:
    """For each entry of `most`, a draw k from 0 to it in proportion to `ratio ** k`, by inverting the distribution.

    With `clip`, the last also takes the chance of all that lie beyond it.
    """
    # The rate has a floor, since a ratio of 1 would divide by zero. It is so low that the draw is then uniform.
    rate = jnp.maximum(-jnp.log(jnp.maximum(ratio, 1e-30)), 1e-20)
    share = 1 if clip else -jnp.expm1(-rate * (most + 1).astype(jnp.float32))
    draw = -jnp.log1p(-share * jax.random.uniform(key, most.shape, jnp.float32)) / rate
    return jnp.minimum(jnp.minimum(draw, 2.0**30).astype(jnp.int32), most)


def distinct_below(key: jax.Array, bound: jax.Array, draws: int, run: jax.Array) -> jax.Array:
    """Draws from `0 .. bound - 1` that are distinct within each `run` of them, in every order alike.

    Each run is the start of a Fisher-Yates shuffle, whose draw i swaps positions i and `target[i]`.
    Sorting finds the swaps that meet, so the cost depends on `draws` and not on `bound`.
    """
    draw = jnp.arange(draws, dtype=jnp.int32)
    index = draw % run
    first = draw - index  # the first draw of the same run
    target = index + below(key, jnp.maximum(bound - index, 1), (draws,))

    # A draw takes the number that stands at its target. That is the target's own number, unless an earlier draw had
    # the same target and swapped another number in. `previous` is the latest such draw, or -1.
    firsts, targets, order = jax.lax.sort((first, target, draw), num_keys=3)
    same = (firsts == jnp.roll(firsts, 1)) & (targets == jnp.roll(targets, 1)) & (draw > 0)
    previous = scatter(jnp.zeros_like(target), order, jnp.where(same, jnp.roll(order, 1), -1), unique=True)

    # That draw swapped in the number at its own position, which a still earlier swap may have put there. `source` is
    # that earlier swap, and `origin` follows such chains to their starts.
    hit = jnp.where((index < target) & (target < run), first + target, draws)
    source = scatter(jnp.full_like(target, -1), hit, draw, how="max")
    source = jnp.where(source < 0, draw, source)
    origin = repeat(draws.bit_length(), lambda _, source: source[source], source, ())
    return jnp.where(previous < 0, target, index[origin[previous]])


def word(seed: jax.Array, stride: jax.Array, n: jax.Array | int) -> jax.Array:
    """Stretches two random uint32 words, `seed` and `stride`, into a few more, and gives the n-th.

    This is MurmurHash3's finalizer on a counter: a fraction of the cost of more words from the key.
    """
    x = seed + (stride | 1) * n
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> shift) * np.uint32(factor)
    return x ^ x >> 16


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper half of the 64-bit product of uint32 arrays, which JAX lacks when x64 is off."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    cross = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (cross >> 16) + (a_low * b_high + (cross & 0xFFFF) >> 16)
