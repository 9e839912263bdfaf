"""Counting the multiply-accumulates (MACs) that run on bwgmma, and those that stay outside it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
from torch.utils import _python_dispatch as dispatch  # pyright: ignore[reportMissingImports]
from torch.utils.flop_counter import flop_registry  # pyright: ignore[reportMissingImports]


@dataclass
class Macs:
    on_bwgmma: int = 0
    outside: int = 0
    uncounted: set[str] = field(default_factory=set)  # Custom operators, into which the count cannot look.

    @property
    def share(self) -> float:
        """The part of all MACs that ran on bwgmma, from 0 to 1."""
        return self.on_bwgmma / max(self.on_bwgmma + self.outside, 1)

    def __str__(self) -> str:
        share = math.floor(self.share * 10_000) / 10_000  # Rounded down, so that 100% means all.
        text = f"{self.on_bwgmma:,} of {self.on_bwgmma + self.outside:,} MACs ran on bwgmma ({share:.2%})"
        return text + (f"; not counted: {', '.join(sorted(self.uncounted))}" if self.uncounted else "")


@contextlib.contextmanager
def count_macs() -> Iterator[Macs]:
    """Counts the MACs of all products, convolutions and attention within the `with` block, backward ones included."""
    # Any function mode keeps torch's transformer layers off their fused operators, which would hide their products.
    with torch.overrides.BaseTorchFunctionMode(), Counter() as counter:
        yield counter.macs


def record(*, on_bwgmma: int = 0, outside: int = 0) -> None:
    """Tells the active counts of work that torch does not see."""
    for mode in dispatch._get_current_dispatch_mode_stack():
        if isinstance(mode, Counter):
            mode.macs.on_bwgmma += on_bwgmma
            mode.macs.outside += outside


def attention_macs(result: tuple[int, ...], keys: tuple[int, ...]) -> int:
    """From the two shapes. Hidden pairs of a query and a key count too, as in torch's own counter."""
    return math.prod(result[:-1]) * keys[-2] * (keys[-1] + result[-1])


def _recurrent(x: Any, *weights: Any) -> int:
    return math.prod(x.shape[:-1]) * sum(each.numel() for each in weights if each.ndim == 2)


# The operators that torch's own counter lacks. Each formula takes the result and then the arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("dot", "vdot", "mv"), lambda _, a, *rest: a.numel()),
    **dict.fromkeys(("addmv", "addmv_"), lambda _, c, a, *rest: a.numel()),
    **dict.fromkeys(
        ("addmm_", "_addmm_activation", "addbmm", "addbmm_", "baddbmm_"),
        lambda _, c, a, b, *rest: a.numel() * b.shape[-1],
    ),
    "_int_mm": lambda _, a, b: a.numel() * b.shape[-1],
    "_grouped_mm": lambda y, a, b, *rest: a.numel() * b.shape[-1] if a.ndim == 2 else y.numel() * a.shape[-1],
    "_trilinear": lambda _, *operands: math.prod(_trilinear_shape(operands[:3], operands[3:6])),
    "conv_tbc": lambda y, x, weight, *rest: math.prod(y.shape[:-1]) * weight.numel(),
    "mkldnn_rnn_layer": lambda _, x, *rest: _recurrent(x, *rest[:2]),
    "mkldnn_rnn_layer_backward": lambda _, x, *rest: 2 * _recurrent(x, *rest[:2]),
    "_cudnn_rnn": lambda _, x, weights, *rest: _recurrent(x, *weights),
    "_cudnn_rnn_backward": lambda _, x, weights, *rest: 2 * _recurrent(x, *weights),
    "_scaled_dot_product_flash_attention_for_cpu": lambda y, q, k, *rest: attention_macs(y[0].shape, k.shape),
    # The scores again, and the gradients of the probabilities, V, Q and K.
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, dy, q, k, *rest: (
        2 * attention_macs(dy.shape, k.shape) + q.numel() * k.shape[-2]
    ),
}


def _trilinear_shape(operands: tuple[Any, ...], new_axes: tuple[list[int], ...]) -> Any:
    shapes = [list(each.shape) for each in operands]
    for shape, axes in zip(shapes, new_axes, strict=True):
        for axis in sorted(axes):
            shape.insert(axis, 1)
    return torch.broadcast_shapes(*shapes)


class Counter(dispatch.TorchDispatchMode):
    """It sees torch's operators themselves, so no way of writing a product escapes it."""

    def __init__(self) -> None:
        super().__init__()
        self.macs = Macs()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        if func.namespace == "aten" and operator not in flop_registry:
            with self:  # In inference mode, operators such as `linear` arrive whole.
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if func.namespace == "aten" and operator.__name__ in _FORMULAS:
            self.macs.outside += _FORMULAS[operator.__name__](result, *args)
        elif operator in flop_registry:
            self.macs.outside += flop_registry[operator](*args, **kwargs, out_val=result) // 2
        elif func.namespace not in ("aten", "prim", "profiler"):
            self.macs.uncounted.add(str(operator))
        return result
