"""Linear layers whose weights are codes already, with their scales beside them."""

from dataclasses import dataclass
from typing import Any

import torch  # pyright: ignore[reportMissingImports]

from bwgmma import checkpoints
from bwgmma.checkpoints import naming
from bwgmma.checkpoints.libraries import stated_block_sizes
from bwgmma.pytorch.operands import Weight
from bwgmma.pytorch.tensors import to_numpy


def _held(layer: Any) -> dict[str, Any]:
    everything = vars(layer) | layer._buffers | layer._parameters
    return {name: each for name, each in everything.items() if isinstance(each, torch.Tensor) or type(each) is float}


def is_conv1d(layer: Any) -> bool:
    """transformers' name for a linear layer whose weight is [inputs, outputs]."""
    return any(each.__name__ == "Conv1D" for each in type(layer).__mro__)


@dataclass(frozen=True)
class StoredWeight:
    name: str  # Of the codes.
    dtypes: dict[str, Any]  # Of the codes and their scales. Casting a model widens these too, and we undo that.

    @classmethod
    def of(cls, layer: Any) -> "StoredWeight | None":
        """None unless it is a linear layer with codes."""
        held = _held(layer)
        is_linear = hasattr(layer, "in_features") or "Linear" in type(layer).__name__ or is_conv1d(layer)
        name = naming.stored_name("weight", held)
        if not is_linear or name is None or held[name].ndim != 2 or held[name].element_size() > 1:
            return None
        return cls(name, {each: torch.as_tensor(held[each]).dtype for each in (name, *naming.companions(name, held))})

    def read(self, layer: Any) -> Weight:
        def load(name: str) -> Any:
            return to_numpy(torch.as_tensor(getattr(layer, name)).detach().to(self.dtypes[name]))

        block = getattr(layer, "block_size", None)
        sizes = stated_block_sizes({"block_size": list(block) if isinstance(block, tuple) else block})
        if (found := checkpoints.read(self.name, self.dtypes, load, block_sizes=sizes)) is None:
            raise ValueError("its weight has no scale beside it")
        if found.recipe is None:
            raise ValueError(f"its {found.codes.dtype} codes, in blocks of {found.blocks}, fit no recipe")
        weight = found if is_conv1d(layer) else found.T
        if weight.axis == -1 or (is_conv1d(layer) and weight.input_scales is not None):
            raise ValueError("its scales are for a sum over its outputs")
        return Weight(weight.replace(input_scales=None), weight.input_scales)
