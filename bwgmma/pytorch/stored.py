"""Layers whose weights are codes already, with their scales beside them."""

from typing import Any

import torch  # pyright: ignore[reportMissingImports]

from bwgmma import checkpoints
from bwgmma.model.linear import BLOCK
from bwgmma.pytorch.tensors import FP4_PAIRS, to_numpy
from bwgmma.scaled_array import Quantized

WEIGHT = "weight"


def stored_types(layer: Any) -> dict[str, Any]:
    """The dtypes of the weight and of its scales, by name. It is empty unless the layer has codes and a scale."""
    held = vars(layer) | layer._buffers | layer._parameters
    names = checkpoints.companions(WEIGHT, [name for name, each in held.items() if each is not None])
    weight = held.get(WEIGHT)
    if not names or not isinstance(weight, torch.Tensor) or weight.ndim != 2 or weight.element_size() > 1:
        return {}
    return {name: torch.as_tensor(held[name]).dtype for name in (WEIGHT, *names)}


def stored_weight(layer: Any, types: dict[str, Any]) -> Quantized:
    """As the layer holds it. Casting a model widens its codes too, so they are brought back to `types`."""
    names = [name for name in types if name != WEIGHT]
    if [name.removeprefix(WEIGHT) for name in names] not in [
        [first, *second] for first in (checkpoints.SCALE, checkpoints.INVERSE) for second in ((), (checkpoints.SECOND,))
    ]:
        raise ValueError(f"it has {' and '.join(names)}, and we know only weight_scale or weight_scale_inv")
    arrays = [to_numpy(torch.as_tensor(getattr(layer, name)).detach().to(dtype)) for name, dtype in types.items()]
    found = checkpoints.scaled_tensor(*arrays)
    if types[WEIGHT] in (torch.uint8, FP4_PAIRS) and found.recipe not in ("mxfp4", "nvfp4"):
        raise ValueError("its weight is bytes, and its scales are not those of MXFP4 or NVFP4")
    block = getattr(layer, "block_size", None)
    if isinstance(block, tuple | list) and found.recipe == "block128" and set(block) - {1, BLOCK}:
        raise ValueError(f"its blocks are {tuple(block)}, and we know only blocks of {BLOCK}")
    return found
