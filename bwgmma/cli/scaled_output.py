"""Where the scales of a quantised result go."""

import numpy as np

from bwgmma import files
from bwgmma.api.quantized import Quantized
from bwgmma.checkpoints import naming
from bwgmma.files.locations import CONTAINERS
from bwgmma.files.outputs import Outputs, is_same_file


class ScaledOutput:
    """By default they go beside the codes, named as checkpoints name them.

    An archive of codes also keeps them when an option sends them elsewhere, so that it never stands for other numbers.
    """

    def __init__(
        self, outputs: Outputs, key: str, output: str, ndim: int, wanted: str | None, option: str, recipe: str | None
    ) -> None:
        path, name = files.locate(wanted or output)
        is_container = path.suffix.lower() in CONTAINERS
        if not is_container and recipe == "nvfp4":
            raise ValueError(f"nvfp4 has two scales: write to an .npz or .safetensors file, or name one with {option}")
        if not is_container and not wanted:
            raise ValueError(f"the result has scales: write to an .npz or .safetensors file, or name one with {option}")
        home, codes_name = files.locate(output)
        beside = naming.scale_name(codes_name or key)
        name = name if wanted and name else beside if recipe else "scales"
        self._key, self.facts = key, {"scales": f"{path}:{name}" if is_container else str(path)}
        outputs.add_array("scales", wanted or f"{path}:{name}", ndim, default_name=name)
        if recipe == "nvfp4":
            outputs.add_array("the second scale", f"{path}:{name}_2")
        is_found_there = is_same_file(path, home) and naming.LIKE_A_SCALE.search(name)
        if home.suffix.lower() in CONTAINERS and not is_found_there:
            outputs.add_array("their copy", f"{home}:{beside}")
            if recipe == "nvfp4":
                outputs.add_array("its copy", f"{home}:{beside}_2")

    def arrays(self, result: Quantized) -> dict[str, np.ndarray]:
        scale = np.array(result.scale, np.float32)
        scales = scale.reshape(1) if result.scales is None else result.scales
        copies = {"their copy": scales, "its copy": scale}
        return {self._key: result.codes, "scales": scales, "the second scale": scale, **copies}
