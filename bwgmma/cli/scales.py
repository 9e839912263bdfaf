"""Scales on the command line: those beside a tensor in its file, those that an option names, and those of a result."""

import numpy as np

from bwgmma import checkpoints, files
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs
from bwgmma.files.locations import CONTAINERS
from bwgmma.files.outputs import Outputs
from bwgmma.scaled_array import Quantized


def with_scales_beside(
    inputs: Inputs, location: str, codes: np.ndarray, axis: int | None = None, hint: str = ""
) -> Quantized | None:
    """The tensor with the scales that its file keeps beside it, if they suit a sum over `axis`. It says which."""
    path, name, beside = files.companions(location)
    first = [each for each in (name + checkpoints.SCALE, name + checkpoints.INVERSE) if each in beside]
    wanted = first + [each for each in beside if each == name + checkpoints.SECOND]
    if not beside and name.endswith("weight") and codes.itemsize == 1:
        common.note(f"{location}: its file holds no {name}{checkpoints.SCALE}, so no scale was applied")
    if len(first) != 1 or len(wanted) < len(beside):
        return None
    arrays = [inputs.read_companion(path, each) for each in wanted]
    try:
        found = checkpoints.scaled_tensor(codes, *arrays)
        if axis is not None and codes.ndim > 1 and found.axis not in (None, axis):
            raise ValueError(f"its scales are for a sum over the other axis{hint}")
    except (ValueError, TypeError) as error:
        common.warn(f"{location}: {' and '.join(wanted)} not used: {error}")
        return None
    as_pairs = ", with its bytes as pairs of e2m1" * (found.codes.size > codes.size)
    common.note(f"{location}: scaled by {' and '.join(wanted)} ({found.recipe}){as_pairs}")
    return found


class ScaledOutput:
    """Where a result's codes and scales go: by default side by side in one file, named as checkpoints name them."""

    def __init__(
        self, outputs: Outputs, key: str, output: str, ndim: int, wanted: str | None, option: str, recipe: str | None
    ) -> None:
        path, name = files.locate(wanted or output)
        is_container = path.suffix.lower() in CONTAINERS
        if not is_container and recipe == "nvfp4":
            raise ValueError(f"nvfp4 has two scales: write to an .npz or .safetensors file, or name one with {option}")
        if not is_container and not wanted:
            raise ValueError(f"the result has scales: write to an .npz or .safetensors file, or name one with {option}")
        name = name if wanted and name else (files.locate(output)[1] or key) + checkpoints.SCALE
        self._key, self.facts = key, {"scales": f"{path}:{name}" if is_container else str(path)}
        outputs.add_array("scales", wanted or f"{path}:{name}", ndim, default_name=name)
        if recipe == "nvfp4":
            outputs.add_array("the second scale", f"{path}:{name}_2")

    def arrays(self, result: Quantized) -> dict[str, np.ndarray]:
        scale = np.array(result.scale, np.float32)
        scales = scale.reshape(1) if result.scales is None else result.scales
        return {self._key: result.codes, "scales": scales, "the second scale": scale}
