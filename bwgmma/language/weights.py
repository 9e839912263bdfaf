"""A linear layer's weights in FP8. Rearranging them changes no code."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.linear import BLOCK
from bwgmma.model.matrices import pad

RECIPES = ("tensor", "rowwise", "block128")
PADDING = -1  # In a list of places: a zero.


def gathered(values: np.ndarray, places: np.ndarray, axis: int = 0) -> np.ndarray:
    result = values.take(places, axis)
    result.swapaxes(0, axis)[places == PADDING] = 0
    return result


@dataclass(frozen=True)
class Weights:
    codes: np.ndarray  # uint8 [outputs, inputs], in E4M3.
    scales: np.ndarray  # float32 [outputs, 1 or a column for each 128 inputs]
    bias: np.ndarray | None = None

    @classmethod
    def of(cls, codes: np.ndarray, scales: np.ndarray) -> "Weights":
        """`scales` has one row, or one for each output, or one for each 128 of them."""
        if len(scales) != len(codes):
            scales = np.repeat(scales, len(codes) if len(scales) == 1 else BLOCK, axis=0)[: len(codes)]
        return cls(np.ascontiguousarray(codes).view(np.uint8), scales)

    @classmethod
    def quantized(cls, values: np.ndarray, recipe: str) -> "Weights":
        outputs, inputs = values.shape
        height, width = {"tensor": values.shape, "rowwise": (1, inputs), "block128": (BLOCK, BLOCK)}[recipe]
        padded = pad(values, height, width)
        groups = padded.reshape(-1, height, padded.shape[1] // width, width)
        scales = np.abs(groups).max(axis=(1, 3), keepdims=True) / np.float32(E4M3.largest)
        scales[scales < 2.0**FP32.min_exponent] = 1
        codes = (groups / scales).astype(E4M3.dtype).reshape(padded.shape)
        return cls.of(codes[:outputs, :inputs], scales[:, 0, :, 0])

    @classmethod
    def stacked(cls, parts: Sequence["Weights"]) -> "Weights":
        blocks = max(part.blocks for part in parts)
        return cls(
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.in_blocks(blocks).scales for part in parts]),
            np.concatenate(biases) if (biases := [part.bias for part in parts if part.bias is not None]) else None,
        )

    @property
    def blocks(self) -> int:
        return self.scales.shape[1]

    def in_blocks(self, blocks: int) -> "Weights":
        return Weights(self.codes, np.broadcast_to(self.scales, (len(self.codes), blocks)), self.bias)

    def outputs(self, places: np.ndarray) -> "Weights":
        bias = None if self.bias is None else gathered(self.bias, places)
        return Weights(gathered(self.codes, places), gathered(self.scales, places), bias)

    def over(self, unit: float) -> "Weights":
        """The layer whose results count in this power of two."""
        return Weights(self.codes, self.scales / unit, None if self.bias is None else self.bias / unit)

    def values(self) -> np.ndarray:
        scales = self.scales if self.blocks == 1 else np.repeat(self.scales, BLOCK, axis=1)[:, : self.codes.shape[1]]
        return self.codes.view(E4M3.dtype).astype(np.float64) * scales
