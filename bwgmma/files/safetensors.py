"""safetensors files. The library checks and writes them, but cannot hand FP8 tensors to numpy."""

import json
import math
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
import safetensors.numpy

from bwgmma.arguments import check_size
from bwgmma.files.npy import as_numpy_type
from bwgmma.model.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, SCALE_DTYPE

DTYPES = {
    "F8_E4M3": E4M3.dtype,
    "F8_E5M2": E5M2.dtype,
    "F8_E4M3FNUZ": E4M3FNUZ.dtype,
    "F8_E5M2FNUZ": E5M2FNUZ.dtype,
    "F8_E8M0": SCALE_DTYPE,
    "BF16": BF16.dtype,
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
}


def members(path: Path) -> list[str]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return list(file.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged or not a safetensors file ({error})") from None


def read(path: Path, name: str) -> np.ndarray:
    """A tensor that `members` has listed."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name} has the type {entry['dtype']}, which is not supported")
        check_size(name, entry["shape"])
        count = math.prod(entry["shape"])
        return np.fromfile(file, DTYPES[entry["dtype"]], count, offset=entry["data_offsets"][0]).reshape(entry["shape"])


def write(file: IO[bytes], name: str, values: np.ndarray) -> None:
    stored = values if values.dtype in DTYPES.values() else as_numpy_type(values)
    file.write(safetensors.numpy.save({name: np.require(stored, requirements="C")}))
