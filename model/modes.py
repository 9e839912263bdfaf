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


class Saturate(enum.IntEnum):
    NONE = 0
    FINITE = 1  # Inf stays non-finite.
    ALL = 2
