"""Rounding and saturation modes. The values are the codes at the converter's ports."""

import enum


class Rounding(enum.IntEnum):
    NEAREST_EVEN = 0
    TOWARD_ZERO = 1
    STOCHASTIC = 2
    HOTSWAP = 3

    @property
    def is_random(self) -> bool:
        return self in (Rounding.STOCHASTIC, Rounding.HOTSWAP)


class BlockScaling(enum.IntEnum):
    """How an MX block's scale follows from its largest magnitude."""

    OFF = 0
    FLOOR = 1  # OCP's rule: the largest values may saturate.
    UP = 2  # One more where that avoids it.


class Saturate(enum.IntEnum):
    NONE = 0
    FINITE = 1  # Inf stays non-finite.
    ALL = 2
