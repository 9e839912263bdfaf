"""Block scales as the hardware takes them."""

import numpy as np

from bwgmma.model.formats import E2M1, SCALE_BLOCK
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import MX, Exact, Product, Runs, ScaleFormat


def require_buildable_scales(product: Product, fmt: ScaleFormat, block: int) -> None:
    is_fp4, is_mx = product.a == product.b == E2M1, fmt is ScaleFormat.E8M0 and block == SCALE_BLOCK
    if isinstance(product.rule, Exact):
        is_buildable = is_fp4 and fmt is ScaleFormat.E4M3
    else:
        is_buildable = is_mx or isinstance(product.rule, Runs)
    if is_buildable:
        return
    if is_fp4:
        nearest = "the profile fp4 or mx" if is_mx else "the profile fp4"
    elif is_mx:
        nearest = "the profile " + ("mx" if {product.a, product.b} <= set(MX.formats) else "custom")
    else:
        nearest = "e2m1 x e2m1, or the profile mx with one E8M0 scale for each 32"
    raise ValueError(
        f"{product.a.name} x {product.b.name} under {product.rule.name}, with one {fmt.name} scale for each {block} "
        f"elements, exists in the model only; the nearest in hardware is {nearest}"
    )


def scale_codes(operands: Matrices, block: int, group: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes [batch, M, count] and [batch, count, N], repeated so that each `block` products have their own.

    The last one also serves the zeros that fill up the last group.
    """
    assert operands.scales is not None
    k = operands.a.shape[2]
    chosen = np.minimum(np.arange(0, -(-k // group) * group, block), k - 1) // operands.scale_block
    return operands.scales[0].view(np.uint8)[..., chosen], operands.scales[1].view(np.uint8)[:, chosen]
