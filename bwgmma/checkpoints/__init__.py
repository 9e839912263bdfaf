"""Tensors of codes, and the scales that a checkpoint or one of our own files keeps beside them.

The names and layouts are those of compressed-tensors 0.21, ModelOpt 0.49, torchao 0.18 and DeepSeek-V3. Whatever else
looks like a part of a tensor is refused, since the codes alone are not its values.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from bwgmma.api.quantized import Quantized
from bwgmma.checkpoints import libraries
from bwgmma.checkpoints.naming import companions, is_weight, role_of, scale_name
from bwgmma.checkpoints.scales import with_scales


def read(
    name: str,
    names: Collection[str],
    load: Callable[[str], np.ndarray],
    *,
    metadata: Mapping[str, str] | None = None,
    block_sizes: Collection[int] = (),
    may_be_wide: bool = False,
) -> Quantized | None:
    """The tensor `name` with its scales, or None if it has none. It raises ValueError unless it can apply them all.

    `names` are those of the whole checkpoint, `metadata` is that of the tensor's safetensors file, and `block_sizes`
    are those that the checkpoint states. A wide tensor may have had its scales applied already, so it is refused unless
    `may_be_wide`.
    """
    parts: dict[str, str] = {}
    for other in companions(name, names):
        if (role := role_of(other, name, names)) is None:
            raise ValueError(f"{other} lies beside {name}, and it is not known how to apply it")
        if parts.setdefault(role, other) != other:
            raise ValueError(f"both {parts[role]} and {other} lie beside {name}, and only one can be its scale")
    if not parts:
        return None
    if "scales" not in parts:
        raise ValueError(f"{name} has {' and '.join(parts.values())}, but no {scale_name(name)}")
    arrays = {role: load(other) for role, other in ({"codes": name} | parts).items()}
    sizes = [*block_sizes]
    if name.endswith("_packed"):
        arrays = libraries.from_compressed_tensors(arrays)
    elif name.endswith("_qdata"):
        fields = libraries.torchao_fields(name, metadata or {})
        arrays, sizes = libraries.from_torchao(arrays, fields), sizes + libraries.stated_block_sizes(fields)
    elif is_weight(name):
        arrays = libraries.from_modelopt(arrays)
    if (dtype := arrays["codes"].dtype).itemsize > 1 and not (may_be_wide and dtype.kind not in "iu"):
        raise ValueError(f"{name} has {parts['scales']}, but it is {dtype}, not FP8, FP6, FP4 or int8")
    return with_scales(**arrays, block_sizes=sizes)
