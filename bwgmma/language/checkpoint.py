"""A checkpoint's tensors, each of which must be taken or accounted for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bwgmma.files import safetensors
from bwgmma.language.source import Source
from bwgmma.language.weights import Weights
from bwgmma.model.formats import BF16, E4M3, FP16, FP32, FP64, SCALE_DTYPE
from bwgmma.model.linear import BLOCK

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PREFIX = re.compile(r"^(model|transformer)\.")
WIDE = [fmt.dtype for fmt in (BF16, FP16, FP32, FP64)]
SCALES = ("weight_scale", "weight_scale_inv")  # Both multiply the codes.
# Old versions of transformers saved the causal mask and RoPE's frequencies, and none reads them back.
DERIVED = re.compile(r"h\.\d+\.attn\.(masked_)?bias|(.*\.)?rotary_emb\.inv_freq")
ACTIVATION_SCALE = re.compile(r".*\.(input_scale|input_scale_ub|activation_scale|output_scale|(q|k|v|kv|prob)_scale)")


class Checkpoint:
    """Tensors go by their names without the prefix `model.` or `transformer.`."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _shards(source):
            with _naming(path):
                members = safetensors.members(path)
            for stored in members:
                if (name := PREFIX.sub("", stored)) in self:
                    raise ValueError(f"{self._name} has the tensor {name} twice")
                self._places[name] = path, stored
        self._left = {name for name in self._places if not DERIVED.fullmatch(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def _take(self, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
        if name not in self:
            raise ValueError(f"{self._name} lacks the tensor {name}")
        path, stored = self._places[name]

        def check(shape: tuple[int, ...]) -> None:
            if shape not in shapes:
                wanted = " or ".join(map(str, dict.fromkeys(shapes)))
                raise ValueError(f"{stored} has the shape {shape}, but config.json asks for {wanted}")

        self._left.discard(name)
        with _naming(path):
            return safetensors.read(path, stored, check)

    def _finite(self, name: str, values: np.ndarray, dtypes: list[np.dtype]) -> np.ndarray:
        if values.dtype not in dtypes:
            allowed = ", ".join(dtype.name for dtype in dtypes)
            raise ValueError(f"the tensor {name} is {values.dtype.name}, which is not implemented (only {allowed})")
        with np.errstate(over="ignore", invalid="ignore"):
            wide = values.astype(np.float32, copy=False)
        if not np.isfinite(wide).all():
            raise ValueError(f"the tensor {name} holds NaN or Inf")
        return wide

    def floats(self, name: str, *shape: int) -> np.ndarray:
        return self._finite(name, self._take(name, shape), WIDE)

    def matrix(self, layer: str, outputs: int, inputs: int, *, by_input: bool = False) -> np.ndarray | Weights:
        """float32 [outputs, inputs], or the checkpoint's own FP8. With `by_input` it is stored the other way round."""
        name, order = f"{layer}.weight", -1 if by_input else 1
        stored = self._take(name, (outputs, inputs)[::order])
        stored = stored.T if by_input else stored
        wide = self._finite(name, stored, [*WIDE, E4M3.dtype])
        if stored.dtype != E4M3.dtype:
            return wide
        name = next((f"{layer}.{each}" for each in SCALES if f"{layer}.{each}" in self), None)
        if name is None:
            raise ValueError(f"{layer}.weight is FP8, but {self._name} lacks its {' or '.join(SCALES)}")
        down, across = -(-outputs // BLOCK), -(-inputs // BLOCK)
        grids = [grid[::order] for grid in ((1, 1), (outputs, 1), (down, across), (outputs, across))]
        scales = self._finite(name, self._take(name, (), (1,), (outputs,), *grids), [*WIDE, SCALE_DTYPE])
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales.T if by_input else scales
        return Weights.of(stored, scales)

    def finish(self) -> list[str]:
        """Refuses what was left over. Returns a remark on what is of no use here."""
        if unknown := sorted(name for name in self._left if not ACTIVATION_SCALE.fullmatch(name)):
            more = f" and {len(unknown) - 1} more" * (len(unknown) > 1)
            raise ValueError(f"{self._name} has the tensor {unknown[0]}{more}, for which config.json has no use")
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in self._left}))
        return [f"the checkpoint's {kinds} is not used: activations get scales of their own"] if kinds else []


def _shards(source: Source) -> list[Path]:
    if whole := source.find(WHOLE):
        return [whole]
    if not source.find(INDEX):
        raise ValueError(f"{source.name} has neither {WHOLE} nor {INDEX}; other formats are not read")
    places = source.json(INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) and Path(x).name == x for x in places.values()):
        raise ValueError(f"{INDEX} of {source.name} needs a weight_map that names files beside it")
    return [source.path(file) for file in sorted(set(places.values()))]


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
