"""Swapping the linear layers of a model.

A layer stays the same object and only changes its class. So its parameters, hooks and mode, the optimisers that hold
it and the weights that are tied to it are all as they were.
"""

import dataclasses
import functools
import warnings
from collections.abc import Collection
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
from torch.nn.utils import parametrize  # pyright: ignore[reportMissingImports]

from bwgmma.pytorch.backward import Noise
from bwgmma.pytorch.linear import CLOCK, Linear, Precision
from bwgmma.pytorch.stored import stored_types, stored_weight
from bwgmma.pytorch.tensors import untraced
from bwgmma.scaled_array import FP32_RECIPES


def replace_linear(
    model: Any,
    *,
    skip: str | Collection[str] = (),
    recipe: str | None = None,
    scale_rounding: str | None = None,
    fp8_backward: bool = False,
    seed: int = 0,
    **options: Any,
) -> list[Linear]:
    """Makes each `torch.nn.Linear`, and each `Conv1D` of transformers, use `gemm`. It returns those layers.

    - `skip` has the exact names of layers to leave, as `named_modules` gives them.
    - `recipe` and `scale_rounding` are `quantize`'s. Without a recipe, operands are E4M3 with a power-of-two scale.
      A layer that has codes with a `weight_scale` or `weight_scale_inv` keeps them.
    - With `fp8_backward` the gradients' products are FP8 too, with E5M2 gradients rounded stochastically from `seed`.
    - `options` go to `gemm`.
    """
    precision = Precision(recipe, scale_rounding, fp8_backward, seed)
    precision.check(options)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: each for name, each in modules.items() if _is_linear(each)}
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for name in skipped:
        if name not in layers:
            near = [each for each in layers if str(name).lower() in each.lower()] or list(layers)
            raise ValueError(f"skip names {name!r}, which is not a linear layer; there are {_listed(near)}")
    kept = {id(layers[name]) for name in skipped}
    chosen = {name: each for name, each in layers.items() if id(each) not in kept}
    if left := [name for name, each in chosen.items() if not _is_plain(each)]:
        warnings.warn(
            f"not swapped, so not in FP8: {_listed(left)}. These have a forward of their own, or belong to a "
            "MultiheadAttention, which calls no layer for its projections. Name them in skip to agree",
            stacklevel=2,
        )
    swapped = {name: each for name, each in chosen.items() if name not in left}
    precisions = {name: _precision_of(name, layer, precision, options) for name, layer in swapped.items()}
    for stream, (name, layer) in enumerate(swapped.items()):
        _swap(layer, name, options)
        layer.precision, layer.noise = precisions[name], Noise(seed, stream)
        for caller in (model, _caller(name, modules)):
            _watch(caller)
    return list({id(each): each for each in swapped.values()}.values())


def _listed(names: list[str]) -> str:
    return (", ".join(names[:6]) or "none") + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _is_conv1d(kind: type) -> bool:
    return kind.__name__ == "Conv1D"


def _is_linear(module: Any) -> bool:
    if isinstance(module, torch.nn.Linear | Linear) or any(map(_is_conv1d, type(module).__mro__)):
        return True
    return (hasattr(module, "in_features") or "Linear" in type(module).__name__) and bool(stored_types(module))


def _types_of(layer: Any) -> dict[str, Any]:
    return getattr(layer, "stored_types", None) or stored_types(layer)


def _precision_of(name: str, layer: Any, wanted: Precision, options: dict[str, Any]) -> Precision:
    """The input of a layer that has codes is quantised in their recipe, unless `wanted` goes with that."""
    if not (types := _types_of(layer)):
        return wanted
    try:
        weight = stored_weight(layer, types)
        if weight.axis not in (None, -2 if any(map(_is_conv1d, type(layer).__mro__)) else -1):
            raise ValueError("its scales are for a sum over its outputs")
        if not any({weight.recipe, wanted.recipe} <= set(kind) for kind in (FP32_RECIPES, ("mxfp8", "mxfp4"))):
            wanted = dataclasses.replace(wanted, recipe=weight.recipe, scale_rounding=None)
        wanted.check(options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot swap {name or 'the layer'}, which is quantised already: {error}") from None
    return wanted


def _is_plain(layer: Any) -> bool:
    """Whether all that it does is the product, and its parent is expected to call it."""
    kind = parametrize.type_before_parametrizations(layer)
    owner = next(each for each in kind.__mro__ if "forward" in vars(each))
    is_projection = kind is torch.nn.modules.linear.NonDynamicallyQuantizableLinear
    is_special = is_projection or "forward" in vars(layer) or issubclass(kind, torch.nn.LazyLinear)
    if _types_of(layer) and not is_special and not any(layer.children()):
        # One forward of its own is what applies the scale. A second would be there to do something else.
        usual = (torch.nn.Module, torch.nn.Linear, Linear)
        return sum("forward" in vars(each) for each in kind.__mro__ if each not in usual) <= 1
    return not is_special and (owner in (torch.nn.Linear, Linear) or _is_conv1d(owner))


def _swap(layer: Any, name: str, options: dict[str, Any]) -> None:
    layer.stored_types = _types_of(layer)
    if not isinstance(layer, Linear):
        kind = _swapped_class(parametrize.type_before_parametrizations(layer))
        if parametrize.is_parametrized(layer):  # torch keeps those in a subclass, which it drops with the last of them.
            kind = type(type(layer).__name__, (kind,), dict(vars(type(layer))))
        layer.__class__ = kind
    layer.options, layer.name_in_model = dict(options), name


@functools.cache
def _swapped_class(original: type) -> type:
    def reduce(layer: Any, _protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), layer.__getstate__()  # pickle cannot find a class that was made at run time.

    members = {"stores_inputs_first": any(map(_is_conv1d, original.__mro__)), "__reduce_ex__": reduce}
    return type(original.__name__, (Linear, original), members | {"__module__": __name__})


def _blank(original: type) -> object:
    return object.__new__(_swapped_class(original))


def _caller(name: str, modules: dict[str, Any]) -> Any:
    """The nearest module above a layer that is more than a list or a dictionary."""
    while name and type(modules[name := name.rpartition(".")[0]]).forward is torch.nn.Module.forward:
        pass
    return modules[name]


def _watch(caller: Any) -> None:
    """A hook also keeps `TransformerEncoderLayer` off its fused path, which would not call its layers."""
    if _note_entry not in caller._forward_pre_hooks.values():
        caller.register_forward_pre_hook(_note_entry)
        caller.register_forward_hook(_warn_of_bypass)


@untraced
def _note_entry(caller: Any, _inputs: object) -> None:
    caller._bwgmma_entered = next(CLOCK)


@untraced
def _warn_of_bypass(caller: Any, _inputs: object, _output: object) -> None:
    for layer in caller.modules():
        if isinstance(layer, Linear) and layer.last_called < caller._bwgmma_entered < layer.last_read:
            layer.last_read = 0
            warnings.warn(
                f"{type(caller).__name__} read the weight of {layer.name_in_model} and never called that layer, "
                "so its product was not in FP8. Name it in skip to agree",
                stacklevel=2,
            )
