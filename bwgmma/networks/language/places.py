"""Lists of places, which say where a layer's inputs or outputs lie on the tile: each entry is an index or padding."""

import numpy as np

from bwgmma.model.linear import HALF_PAIR
from bwgmma.model.matrices import pad

PADDING = -1  # It stands for a zero.


def gathered(values: np.ndarray, places: np.ndarray, axis: int = 0) -> np.ndarray:
    result = values.take(places, axis)
    result.swapaxes(0, axis)[places == PADDING] = 0
    return result


def padded(places: np.ndarray, multiple: int) -> np.ndarray:
    return pad(places, multiple, fill=PADDING)


def paired(places: np.ndarray) -> np.ndarray:
    """32 places of the first half, their 32 partners in the second, and so on."""
    return padded(places.reshape(2, -1), HALF_PAIR).reshape(2, -1, HALF_PAIR).swapaxes(0, 1).ravel()


def by_head(heads: int, head_size: int, order: np.ndarray, first: int = 0) -> np.ndarray:
    """[heads, places]: the same order within each head. The heads start at the index `first`."""
    return np.where(order == PADDING, PADDING, first + head_size * np.arange(heads)[:, None] + order)
