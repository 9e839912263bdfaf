"""A linear layer's weights: as the checkpoint gives them, and in FP8."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.linear import BLOCK
from bwgmma.model.matrices import pad
from bwgmma.networks.language.places import gathered

RECIPES = ("tensor", "rowwise", "block128")
OVERFLOW = 464  # Smaller numbers round to a finite E4M3.


@dataclass(frozen=True)
class Weights:
    """A layer in FP8. Rearranging it changes no code."""

    codes: np.ndarray  # uint8 [outputs, inputs], in E4M3.
    scales: np.ndarray  # float32 [outputs, 1 or a column for each 128 inputs]
    bias: np.ndarray | None = None

    @classmethod
    def stacked(cls, parts: Sequence["Weights"]) -> "Weights":
        blocks = max(part.blocks for part in parts)
        biases = [np.zeros(len(part.codes), np.float32) if part.bias is None else part.bias for part in parts]
        return cls(
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.in_blocks(blocks).scales for part in parts]),
            np.concatenate(biases) if any(part.bias is not None for part in parts) else None,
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


@dataclass(frozen=True)
class Layer:
    """A layer before it is rounded."""

    values: np.ndarray  # float32 [outputs, inputs]
    bias: np.ndarray | None = None
    scales: np.ndarray | None = None  # An FP8 checkpoint's, as in `Weights`. Rounding by them gives its codes back.

    def outputs(self, rows: slice) -> "Layer":
        bias, scales = (None if each is None else each[rows] for each in (self.bias, self.scales))
        return Layer(self.values[rows], bias, scales)

    def inputs(self, places: np.ndarray) -> "Layer":
        """Padding moves the inputs out of their blocks, so it gives up scales for blocks."""
        if len(places) == self.values.shape[1]:
            return self
        has_blocks = self.scales is not None and self.scales.shape[1] > 1
        return Layer(gathered(self.values, places, 1), self.bias, None if has_blocks else self.scales)

    def with_outputs_times(self, factors: np.ndarray) -> "Layer":
        bias = None if self.bias is None else self.bias * factors
        scales = None if self.scales is None else self.scales * factors[:, None]
        return Layer(self.values * factors[:, None], bias, scales)

    def with_inputs_times(self, factors: np.ndarray) -> "Layer":
        return Layer(self.values * factors, self.bias, self.scales)

    def quantized(self, recipe: str) -> Weights:
        outputs, inputs = self.values.shape
        if self.scales is None:
            height, width = {"tensor": (outputs, inputs), "rowwise": (1, inputs), "block128": (BLOCK, BLOCK)}[recipe]
        else:
            height, width = 1, inputs if self.scales.shape[1] == 1 else BLOCK
        padded = pad(self.values, height, width)
        groups = padded.reshape(-1, height, padded.shape[1] // width, width)
        largest = np.abs(groups).max(axis=(1, 3))
        if self.scales is None:
            scales = largest / np.float32(E4M3.largest)
        else:  # Inputs that were multiplied may need more room, which a power of two makes without rounding.
            scales = np.ldexp(self.scales, np.frexp(largest / self.scales / OVERFLOW)[1].clip(0))
        scales[np.abs(scales) < 2.0**FP32.min_exponent] = 2.0**FP32.min_exponent
        scales[largest == 0] = 1
        codes = (groups / scales[:, None, :, None]).astype(E4M3.dtype).reshape(padded.shape)[:outputs, :inputs]
        by_output = scales[np.arange(outputs) // height]
        return Weights(np.ascontiguousarray(codes).view(np.uint8), by_output, self.bias)
