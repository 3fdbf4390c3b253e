"""Threefry-2x32 with 20 rounds: the counter-based generator of Salmon and others (SC 2011)."""

import numpy as np

from sampan.ir.node import Array

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_BLOCK = 1 << 15  # elements mixed at a time, so that the hundred passes stay in cache


def random_bits(seed: Array, draw: Array, position: Array) -> Array:
    """The first word of the block that `seed` keys and (`position`, `draw`) counts, as int32."""
    bits = np.empty(position.size, np.uint32)
    operands = [operand.reshape(-1) for operand in (seed, draw, position)]
    for start in range(0, bits.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        bits[block] = _encrypt(*(operand[block] for operand in operands))
    return bits.view(np.int32).reshape(position.shape)


def _encrypt(seed: Array, draw: Array, position: Array) -> Array:
    low_key = seed.astype(np.uint32)
    # A draw's high half does not fit the counter, so it goes into the key.
    high_key = ((seed ^ draw) >> 32).astype(np.uint32)
    keys = (low_key, high_key, low_key ^ high_key ^ _PARITY)
    first: Array = position.astype(np.uint32) + keys[0]
    second = draw.astype(np.uint32) + keys[1]
    for turn in range(20):
        rotation = _ROTATIONS[turn % 8]
        first += second
        second = (second << rotation | second >> (32 - rotation)) ^ first
        if turn % 4 == 3:
            injection = turn // 4 + 1
            first += keys[injection % 3]
            second += keys[(injection + 1) % 3] + np.uint32(injection)
    return first
