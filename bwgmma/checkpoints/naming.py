"""Which tensors of a checkpoint belong to which codes, going by their names."""

import re
from collections.abc import Collection

SCALE = "_scale"
# The argument of `with_scales` that a tensor is, by what follows the name of its codes.
ROLES = {
    SCALE: "scales",
    "_scale_inv": "scales",  # It is named for the scale by which the weights were multiplied.
    "_scale_2": "factor",
    "_weight_scale": "scales",  # ModelOpt's, for a parameter that is not called `weight`.
    "_weight_scale_2": "factor",
    "_per_tensor_scale": "factor",
    "_global_scale": "divisor",
    "_zero_point": "zero_points",
    "_act_pre_scale": "input_scales",
}
LIKE_A_SCALE = re.compile(r"scal(e|ing)|zero_?p|zeros|g_idx|codebook|a(bs)?max|quant_(map|state)|svdquant", re.I)
# These lie beside a weight and do not change it. The scales among them are for rounding the layer's activations.
HARMLESS = re.compile(
    r"bias|_extra_state|weight_shape|scale_input|_weight_act_(per_tensor|quant)_\w+"
    r"|(.*_)?(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point|bias)"
)


def stored_name(name: str, names: Collection[str]) -> str | None:
    """The name under which a checkpoint keeps the values or the codes of a parameter such as `up.weight`."""
    layer, leaf = _split(name)
    return next((each for each in (name, f"{name}_packed", f"{layer}_{leaf}_qdata") if each in names), None)


def parameter_name(stored: str) -> str:
    """The reverse of `stored_name`."""
    layer, leaf = _split(_stem(stored))
    return layer + (leaf.removeprefix("_") if stored.endswith("_qdata") else leaf)


def scale_name(name: str) -> str:
    return _stem(name) + SCALE


def is_weight(name: str) -> bool:
    return _stem(name).endswith("weight")


def _split(name: str) -> tuple[str, str]:
    layer, dot, leaf = name.rpartition(".")
    return layer + dot, leaf


def _stem(name: str) -> str:
    return name.removesuffix("_packed").removesuffix("_qdata")


def owner(name: str, names: Collection[str]) -> str | None:
    """The tensor after which a scale is named."""
    for end in reversed([match.start() for match in re.finditer("[._]", name)]):
        for each in (name[:end], name[:end] + "_packed", name[:end] + "_qdata"):
            if each != name and each in names and not LIKE_A_SCALE.search(_split(each)[1]):
                return each
    return None


def companions(name: str, names: Collection[str]) -> list[str]:
    """The other tensors on which this one's values may depend, those that we cannot apply included."""
    layer, leaf = _split(name)
    is_layers_weight = _stem(leaf) in ("weight", "_weight")

    def belongs(other: str) -> bool:
        local = other.removeprefix(layer)
        if role_of(other, name, names) == "shape":
            return True
        if LIKE_A_SCALE.search(local) and (found := owner(other, names)):
            return found == name and bool(role_of(other, name, names) or not HARMLESS.fullmatch(local))
        if is_layers_weight and HARMLESS.fullmatch(local):
            return False
        if "." in local:  # Such as the rotation that compressed-tensors applies to a layer's input.
            return is_layers_weight and bool(layer)
        return bool(LIKE_A_SCALE.search(local))

    nearby = [other for other in names if other != name and (other.startswith(layer) or len(names) == 2)]
    return list(filter(belongs, nearby))


def role_of(other: str, name: str, names: Collection[str]) -> str | None:
    """Which argument of `with_scales` a companion of `name` is."""
    if other == _split(name)[0] + "pre_quant_scale" and is_weight(name):
        return "input_scales"
    if name.endswith("_packed") and other == _stem(name) + "_shape":
        return "shape"
    if other == "scales" and len(names) == 2:  # As `convert --mx` writes them.
        return "scales"
    return ROLES.get(other.removeprefix(_stem(name))) if other.startswith(_stem(name)) else None
