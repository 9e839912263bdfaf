"""safetensors files. The library checks and writes them, but cannot hand FP8 or FP4 tensors to numpy."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import safetensors

from bwgmma.files.npy import as_numpy_type
from bwgmma.model.formats import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, NARROW_FORMATS, SCALE_DTYPE, format_of
from bwgmma.model.matrices import pack, unpack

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
FORMAT_KEY = "bwgmma.format:{}"  # In the metadata: the format of a U8 tensor's codes, one to a byte.


class File:
    """Its header is checked and read once."""

    def __init__(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "numpy") as checked:
                self.names: list[str] = list(checked.keys())
                self.metadata: dict[str, str] = checked.metadata() or {}
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is damaged or not a safetensors file ({error})") from None
        with path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
        self.path = path

    def read(self, name: str, check_shape: Callable[[tuple[int, ...]], object] = tuple) -> np.ndarray:
        if name not in self._header:
            raise ValueError(f"it has no tensor {name}")
        if not isinstance(entry := self._header[name], dict):  # The library also takes the fields as a list.
            raise ValueError(f"it is damaged: the entry of {name} is not a JSON object")
        kind, shape, start = entry["dtype"], entry["shape"], self._data_start + entry["data_offsets"][0]
        if kind not in (*DTYPES, "F4"):
            raise ValueError(f"{name} has the type {kind}, which is not supported")
        check_shape(tuple(shape))
        if kind == "F4":
            pairs = np.fromfile(self.path, np.uint8, math.prod(shape) // 2, offset=start)
            return unpack(pairs, E2M1.bits).view(E2M1.dtype).reshape(shape)
        values = np.fromfile(self.path, DTYPES[kind], math.prod(shape), offset=start).reshape(shape)
        stated = self.metadata.get(FORMAT_KEY.format(name))
        if stated is None or kind != "U8":
            return values
        if fmt := next((fmt for fmt in NARROW_FORMATS if fmt.name == stated), None):
            return values.view(fmt.dtype)
        raise ValueError(f"it gives {name} the format {stated!r}, which is not supported")


def write(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """FP4 becomes F4, which needs an even last axis. Other formats without a type are U8, and named in the metadata."""
    stored, specs, metadata = {}, {}, {}
    for name, values in arrays.items():
        kind, data = values.dtype.name, values
        if values.dtype == E2M1.dtype and values.ndim and values.size and values.shape[-1] % 2 == 0:
            kind, data = "float4_e2m1fn_x2", pack(values.view(np.uint8), E2M1.bits)
        elif values.dtype not in DTYPES.values() and (fmt := format_of(values.dtype)):
            kind, data, metadata[FORMAT_KEY.format(name)] = "uint8", as_numpy_type(values), fmt.name
        stored[name] = data = np.require(data, requirements="C")  # Kept alive, since a spec only points to it.
        specs[name] = safetensors.TensorSpec(
            dtype=kind, shape=data.shape, data_ptr=data.ctypes.data, data_len=data.nbytes
        )
    file.write(safetensors.serialize(specs, metadata=metadata or None))
