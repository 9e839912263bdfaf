"""What the convolutions and the pools share: how a window moves, and a tensor as images with their channels last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from bwgmma.graph.buffers import new_buffer
from bwgmma.model.convolution import Axis
from bwgmma.model.formats import BF16, FP32
from bwgmma.networks.onnx.builder import Builder
from bwgmma.networks.onnx.epilogue import Epilogue
from bwgmma.networks.onnx.nodes import Refusal, Shape
from bwgmma.networks.onnx.values import Order, Tensor, Value

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
MAX_DISTANCE = 65_535  # Pixels. The tile compares places in 31 bits.


class Window(NamedTuple):
    """An image of one dimension has one line."""

    down: Axis
    across: Axis
    after: tuple[int, int] = (0, 0)  # The padding at the end of each axis.

    @property
    def pixels(self) -> int:
        return self.down.outputs * self.across.outputs


def window_of(
    x: Value, kernel: Sequence[int], *, strides: Sequence[int] | None = None, dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None, auto_pad: str = "NOTSET", ceil_mode: int = 0,
) -> Window:  # fmt: skip
    if (rank := x.ndim - 2) not in (1, 2):
        raise Refusal(f"it works in {rank} dimensions, and only 1 and 2 are implemented")
    if auto_pad not in AUTO_PADS:
        raise Refusal(f"its auto_pad must be one of {', '.join(AUTO_PADS)}, not {auto_pad!r}")
    kernel, strides, dilations = (
        _numbers(name, given, rank, 1)
        for name, given in (("kernel_shape", kernel), ("strides", strides), ("dilations", dilations))
    )
    pads = _numbers("pads", pads, 2 * rank, 0)
    if auto_pad != "NOTSET" and any(pads):
        raise Refusal(f"it has both pads and the auto_pad {auto_pad}")
    axes, ends = [Axis(1)], [0]
    for size, taps, stride, dilation, before, after in zip(
        x.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        reach = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = max((size - 1) // stride * stride + reach - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        outputs = (before + size + after - reach + (stride - 1) * bool(ceil_mode)) // stride + 1
        if ceil_mode and (outputs - 1) * stride >= before + size:  # No window may start behind the image.
            outputs -= 1
        if outputs < 1:
            raise Refusal(f"its window spans {reach} pixels, and its input only {before + size + after} with padding")
        axes.append(Axis(outputs, taps, stride if outputs > 1 else 1, dilation if taps > 1 else 1, before))
        ends.append(after)
    return Window(axes[-2], axes[-1], (ends[-2], ends[-1]))


def _numbers(name: str, given: Sequence[int] | None, count: int, least: int) -> list[int]:
    found = [least] * count if given is None else list(map(int, given))
    if len(found) != count or not least <= min(found) <= max(found) <= MAX_DISTANCE:
        raise Refusal(f"its {name} must be {count} numbers from {least} to {MAX_DISTANCE:,}, not {found}")
    return found


def channels_last(x: Value) -> Order:
    return 0, *range(2, x.ndim), 1


def size_of(x: Value) -> tuple[int, int]:
    """The height and the width of its images."""
    return x.shape[2] if x.ndim > 3 else 1, x.shape[-1]


def images_of(b: Builder, x: Value) -> Any:
    """A view [batch, height, width, channels]."""
    return b.rows(x, channels_last(x)).in_batches(x.shape[0], *size_of(x))


def result_shape(x: Value, channels: int, window: Window) -> Shape:
    return x.shape[0], channels, *(window.down.outputs, window.across.outputs)[4 - x.ndim :]


class Result:
    """A new tensor, which jobs write image by image."""

    def __init__(self, b: Builder, name: str, shape: Shape, order: Order, epilogue: Epilogue) -> None:
        rows = new_buffer(name, (math.prod(shape) // shape[1], shape[1]), epilogue.dtype)
        self.tensor, self._rows, self._epilogue = Tensor.of(rows, shape, order), rows, epilogue
        self._residual = None if epilogue.residual is None else b.rows(epilogue.residual, order)
        self._pixels = len(rows) // shape[0]

    def part(self, image: int, channels: slice = slice(None)) -> tuple[Any, dict[str, Any]]:
        """The view to write, and the fields of the job that finish it."""
        rows, bias = slice(image * self._pixels, (image + 1) * self._pixels), self._epilogue.bias[channels]
        return self._rows[rows, channels], {
            "bias": bias if bias.any() else None,
            "c": None if self._residual is None else self._residual[rows, channels],
            "activation": self._epilogue.activation,
            "result": FP32 if self._rows.dtype == FP32.dtype else BF16,
        }
