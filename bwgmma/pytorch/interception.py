"""Finding the products with a weight while a swapped module runs, however its `forward` writes them."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
from torch import Tensor, nn, overrides  # pyright: ignore[reportMissingImports]

from bwgmma.pytorch.macs import Counter
from bwgmma.pytorch.multiplier import Multiplier
from bwgmma.pytorch.products import PRODUCTS

MULTIPLIER = "_bwgmma_multiplier"  # The attribute of a swapped module.
# The modules whose weights a tensor was made from. It is empty for one made from buffers, and None for an activation.
Origin = tuple[Any, ...] | None
# Only the first argument of these gives the result its values.
CASTS = {Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as}
SELECTIONS = {Tensor.__getitem__, Tensor.index_select, torch.index_select}
_signature = functools.cache(inspect.signature)


def layers_of(model: Any) -> Iterator[tuple[str, Any]]:
    """Its modules under all their names. A parametrisation is a part of its layer."""
    named = model.named_modules(remove_duplicate=False)
    return ((name, module) for name, module in named if "parametrizations" not in name.split("."))


def own_weights(module: Any) -> list[Any]:
    """Its parameters, and a buffer named `weight`, which is how a frozen layer may hold one."""
    found = [*module._parameters.values()]
    if "weight" in module._buffers:
        found.append(module._buffers["weight"])
    if "parametrizations" in module._modules:
        found += module.parametrizations.parameters()
    return [each for each in found if each is not None]


def multiplier_of(module: Any) -> Multiplier | None:
    return vars(module).get(MULTIPLIER)


@contextlib.contextmanager
def intercepting(module: Any) -> Iterator[None]:
    """Around a call of the module. The outermost call starts the mode, and the others join it."""
    active = [each for each in overrides._get_current_function_mode_stack() if isinstance(each, Interception)]
    with contextlib.nullcontext(active[-1]) if active else Interception() as mode:
        mode.note(module)
        caller, mode.running = mode.running, module
        try:
            yield
        finally:
            mode.running = caller


def _tensors(values: Iterable[Any]) -> list[Any]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [each for each in flat if isinstance(each, Tensor)]


class Interception(overrides.TorchFunctionMode):
    """It follows the weights through slices, casts and the like, up to the product in which they meet an activation."""

    def __init__(self) -> None:
        super().__init__()
        self.running: Any = None
        self._noted: set[Any] = set()
        self._held: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # The modules' own tensors, by their `id`.
        self._derived: dict[int, tuple[weakref.ref, Origin]] = {}

    def note(self, model: Any) -> None:
        if model in self._noted:
            return
        for _, module in layers_of(model):
            self._noted.add(module)
            for tensor in module.buffers(recurse="parametrizations" in module._modules):
                self._held.setdefault(id(tensor), (tensor, ()))
            for tensor in own_weights(module):
                self._held[id(tensor)] = tensor, (*(self._origin(tensor) or ()), module)

    def of_layer(self, weight: Any) -> Multiplier | None:
        if owners := self._origin(weight):
            return self._multiplier(owners)
        # A hook may have made a layer's weight out of our sight.
        is_layer = isinstance(self.running, nn.Linear | nn.modules.conv._ConvNd)
        return multiplier_of(self.running) if is_layer else None

    def of_pair(self, x: Any, weight: Any) -> Multiplier | None:
        return self.of_layer(weight) if self._origin(weight) and self._origin(x) is None else None

    def _multiplier(self, owners: tuple[Any, ...]) -> Multiplier | None:
        """A tied weight follows the module that is running. Used from elsewhere, it is left if any owner is."""
        if self.running in owners:
            return multiplier_of(self.running)
        return multiplier_of(owners[-1]) if all(map(multiplier_of, owners)) else None

    def _origin(self, tensor: Any) -> Origin:
        if held := self._held.get(id(tensor)):
            return held[1]
        derived = self._derived.get(id(tensor))
        return derived[1] if derived and derived[0]() is tensor else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.multi_head_attention_forward:
            with self:  # It is written in Python, and calls `linear` for its projections.
                return overrides.redispatch_function(func, types, args, kwargs)
        if func in PRODUCTS and (result := self._on_bwgmma(func, args, kwargs)) is not None:
            return result

        inputs = _tensors(args[:1] if func in CASTS else (*args, *kwargs.values()))
        if func in SELECTIONS and inputs[0].ndim > 2:  # It picks whole matrices, such as experts, not rows of a table.
            inputs = inputs[:1]
        origins = [self._origin(each) for each in inputs]
        known = [each for each in origins if each is not None]
        # Masks and single numbers do not make a weight an activation.
        has_activation = any(
            origin is None and each.ndim and each.dtype != torch.bool
            for each, origin in zip(inputs, origins, strict=True)
        )
        if has_activation and known and (multiplier := self._of_a_matrix(inputs, origins)):
            result = _without_products(func, args, kwargs, multiplier.name)
        else:
            result = func(*args, **kwargs)

        is_derived = known and not has_activation and func is not nn.functional.embedding
        for each in _tensors((args[0] if func is Tensor.__setitem__ else result,)):
            if is_derived:
                self._derived[id(each)] = weakref.ref(each), max(known, key=bool)
            else:
                self._derived.pop(id(each), None)
        return result

    def _on_bwgmma(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        try:
            _signature(PRODUCTS[func]).bind(self, *args, **given)
        except TypeError:  # Such as `out=`.
            return None
        return PRODUCTS[func](self, *args, **given)

    def _of_a_matrix(self, tensors: list[Any], origins: list[Origin]) -> Multiplier | None:
        found = (
            self._multiplier(owners) for each, owners in zip(tensors, origins, strict=True) if owners and each.ndim > 1
        )
        return next(filter(None, found), None)


def _without_products(func: Any, args: Any, kwargs: dict[str, Any], layer: str) -> Any:
    """Runs a function that takes a weight and an activation, and refuses it if it multiplied them."""
    with Counter() as counter:
        result = func(*args, **kwargs)
    if counter.macs.outside or counter.macs.uncounted:
        raise ValueError(
            f"{getattr(func, '__name__', func)} multiplies by a weight of {layer} in a way that bwgmma cannot take "
            f"over. Name it in replace_linear's skip to leave it in torch"
        )
    return result
