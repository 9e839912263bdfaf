"""Swapping a model's products with weights for bwgmma's.

Every module stays the same object, of the same class. So its parameters, hooks and mode, the optimisers that hold it
and the weights that are tied to it are all as they were. It only gains a wrapper around its `forward`.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
from torch import nn  # pyright: ignore[reportMissingImports]

from bwgmma.api.quantized import FP32_RECIPES
from bwgmma.pytorch.interception import MULTIPLIER, intercepting, layers_of, multiplier_of, own_weights
from bwgmma.pytorch.multiplier import Multiplier, Precision
from bwgmma.pytorch.stored import StoredWeight, is_conv1d
from bwgmma.pytorch.tensors import untraced

DRAWN = "bwgmma_random_words"  # In the metadata of a `state_dict`.


def replace_linear(
    model: Any,
    *,
    skip: str | Collection[str] = (),
    recipe: str | None = None,
    scale_rounding: str | None = None,
    fp8_backward: bool = False,
    seed: int = 0,
    **options: Any,
) -> list[Any]:
    """Makes every product with one of the model's weights use `gemm`. It returns the linear and convolution layers.

    That covers linear layers, convolutions, the projections of `MultiheadAttention` and the weights of experts.
    A weight that it cannot reach is refused, here or when the model runs.

    - `skip` has the exact names of modules to leave, with all that they hold, as `named_modules` gives them.
    - `recipe` and `scale_rounding` are `quantize`'s. Without a recipe, operands are E4M3 with a power-of-two scale for
      each row of the input and each output of the weight. A layer that has codes and scales keeps them.
    - With `fp8_backward` the gradients' products are FP8 too, with E5M2 gradients rounded stochastically from `seed`.
    - `options` go to `gemm`.
    """
    precision = Precision(recipe, scale_rounding, fp8_backward, seed, options)
    modules = {name: each for name, each in layers_of(model) if any(map(_has_weights, each.modules()))}
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for name in skipped:
        if name not in modules:
            near = [each for each in modules if str(name).lower() in each.lower()] or list(filter(None, modules))
            raise ValueError(f"skip names {name!r}, which is not a module with weights; there are {_listed(near)}")
    left = {each for name in skipped for each in modules[name].modules()}
    names = {each: name for name, each in modules.items() if each not in left and _has_weights(each)}

    stored = {each: _stored_weight(each) for each in names}
    if obstacles := {name: why for each, name in names.items() if (why := _obstacle(each, stored[each]))}:
        name, why = next(iter(obstacles.items()))
        raise ValueError(
            f"cannot swap {name or 'the model'}: {why}. To leave such modules in torch, pass skip={list(obstacles)}"
        )
    precisions = {each: _precision_of(name, each, stored[each], precision) for each, name in names.items()}

    for module in modules.values():
        _wrap(module)
    for stream, (module, name) in enumerate(names.items()):
        size = sum(each.numel() for each in own_weights(module) if not nn.parameter.is_lazy(each))
        setattr(module, MULTIPLIER, Multiplier(name or "the model", precisions[module], stream, size))
        module.forward.stored = stored[module]
    layers = (nn.Linear, nn.modules.conv._ConvNd)
    return [each for each in names if isinstance(each, layers) or is_conv1d(each) or stored[each]]


class Linear(nn.Linear):
    """A swapped layer, made from a weight [inputs, outputs]. The other arguments are `replace_linear`'s."""

    def __init__(self, weight: Any, bias: Any = None, **options: Any) -> None:
        super().__init__(*weight.shape, bias=False, device="meta")
        self.weight = nn.Parameter(weight.detach().T.clone(), weight.requires_grad)
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        replace_linear(self, **options)


def _listed(names: list[str]) -> str:
    return (", ".join(names[:6]) or "none") + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _matrices(module: Any) -> list[Any]:
    """Quantised layers keep theirs in buffers too, under names such as `qweight`."""
    buffers = [each for name, each in module.named_buffers(recurse=False) if "weight" in name]
    return [each for each in (*own_weights(module), *buffers) if not nn.parameter.is_lazy(each) and each.ndim > 1]


def _is_packed(module: Any) -> bool:
    """As the layers of `torch.ao` are."""
    return hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values")


def _has_weights(module: Any) -> bool:
    return bool(own_weights(module) or _matrices(module)) or _is_packed(module)


def _stored_weight(module: Any) -> StoredWeight | None:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    wrapper = vars(module).get("forward")
    return (wrapper.stored if isinstance(wrapper, _Forward) else None) or StoredWeight.of(module)


def _obstacle(module: Any, stored: StoredWeight | None) -> str | None:
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.Bilinear):
        return f"torch computes the products of {type(module).__name__} inside one operator"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if stored:
        # One forward of its own is what applies the scale. A second would be there to do something else.
        count = sum("forward" in vars(each) for each in type(module).__mro__ if each not in (nn.Module, nn.Linear))
        wrapper = vars(module).get("forward")
        is_patched = (wrapper.patched if isinstance(wrapper, _Forward) else wrapper) is not None
        if count > 1 or is_patched or any(module.children()):
            return "it is quantised already, and its forward may do more than the product"
    elif _is_packed(module) or not all(map(_is_plain, _matrices(module))):
        return "its weights are not plain tensors of real numbers"
    return None


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_floating_point() and tensor.element_size() > 1


def _precision_of(name: str, layer: Any, stored: StoredWeight | None, wanted: Precision) -> Precision:
    """The input of a layer that has codes is quantised in their recipe, unless `wanted` goes with that."""
    if stored is None:
        return wanted
    try:
        recipe = stored.read(layer).quantized.recipe
        if any({recipe, wanted.recipe} <= set(kind) for kind in (FP32_RECIPES, ("mxfp8", "mxfp4"))):
            return wanted
        # One scale for the whole input would let a sample depend on its neighbours.
        return dataclasses.replace(wanted, recipe="rowwise" if recipe == "tensor" else recipe, scale_rounding=None)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot swap {name or 'the layer'}, which is quantised already: {error}") from None


class _Forward:
    """A module's `forward`. Unlike a pair of hooks, it also serves direct calls, and ends the mode after a Ctrl-C."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.patched = vars(module).get("forward")  # Another library's wrapper.
        self.stored: StoredWeight | None = None

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` follows this, and transformers decides by the signature what to pass."""
        return self.patched or functools.partial(type(self.module).forward, self.module)

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.stored and (multiply := multiplier_of(module)):
            [x] = (*args, *kwargs.values())
            with torch._C.DisableTorchFunction():  # Our own products are not to be intercepted.
                return multiply(x, self.stored.read(module), getattr(module, "bias", None))
        if isinstance(module, nn.TransformerEncoderLayer) and args and args[0].is_nested:
            # An unswapped TransformerEncoder packs sequences this way, which only torch's fused attention takes.
            return torch.nested.as_nested_tensor([self(each, *args[1:], **kwargs) for each in args[0].unbind()])
        with intercepting(module):
            return self.__wrapped__(*args, **kwargs)


def _wrap(module: Any) -> None:
    if not isinstance(vars(module).get("forward"), _Forward) and not isinstance(module, torch.jit.ScriptModule):
        module.forward = _Forward(module)
        module.register_forward_pre_hook(_refuse_shallow_copy)
        module.register_state_dict_post_hook(_save_noise)
        module.register_load_state_dict_pre_hook(_load_noise)


def _refuse_shallow_copy(module: Any, _inputs: object) -> None:
    """Any hook also keeps an unswapped `TransformerEncoderLayer` off the fused path, which calls no module."""
    if isinstance(module.forward, _Forward) and module.forward.module is not module:
        raise ValueError("a shallow copy of a swapped module would run the original: use copy.deepcopy")


def _save_noise(module: Any, _state: object, _prefix: str, metadata: dict[str, Any]) -> None:
    if (multiplier := multiplier_of(module)) and multiplier.noise.drawn:
        metadata[DRAWN] = multiplier.noise.drawn


def _load_noise(module: Any, _state: object, _prefix: str, metadata: dict[str, Any], *_: object) -> None:
    if (multiplier := multiplier_of(module)) and DRAWN in metadata:
        multiplier.noise.drawn = metadata[DRAWN]
