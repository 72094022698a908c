"""Running the linear layers of a PyTorch model here. This is the one module that imports torch."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.substitutes import fitting
from cera_wgpu.formats.table import I32, Format, lookup
from cera_wgpu.ops.checks import is_fast
from cera_wgpu.ops.linear import linear
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, quantize, resolve_device

__all__ = ["quantize_linears"]


def quantize_linears(
    module: Any, dtype: str, *, precision: str = "exact", device: Device | None = None
) -> Any:
    """Replaces each nn.Linear in the module by a layer that runs here, and returns the module.

    A layer whose rows are no whole number of blocks gets the next finer format that fits, or stays in floats.
    The result is for inference only. If the module is itself an nn.Linear, its replacement is returned.
    """
    if not isinstance(module, torch.nn.Module):
        raise FormatError(f"quantize_linears needs a torch.nn.Module, got a {type(module).__name__}")
    format, device = lookup(dtype), resolve_device(device)
    if format is I32:
        raise FormatError("weights cannot be quantized to i32")
    quantize(np.zeros(format.block), dtype, device=device)  # refuses a format that has no quantizer
    is_fast(precision)
    # nn.MultiheadAttention never calls its out_proj, but computes with its weight.
    uncalled = {part.out_proj for part in module.modules() if isinstance(part, torch.nn.MultiheadAttention)}
    replacements = {}
    for name, layer in module.named_modules():
        if type(layer).forward is torch.nn.Linear.forward and layer not in uncalled:
            try:
                replacements[layer] = QuantizedLinear(layer, format, precision, device)
            except (FormatError, LimitError) as error:
                raise type(error)(f"layer {name!r}: {error}") from None
    # Only now, so that a failure leaves the module as it was. A layer can be in several places.
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if name and layer in replacements:
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, replacements[layer])
    return replacements.get(module, module)


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives torch tensors, whose dtype and device it keeps. `tensor` is its weight on the GPU."""

    def __init__(self, layer: Any, format: Format, precision: str, device: Device) -> None:
        super().__init__()
        if torch.nn.parameter.is_lazy(layer.weight) or layer.weight.is_meta:
            raise FormatError("its weight has no values yet; load or initialize the module first")
        weight = layer.weight.detach().cpu()
        self.out_features, self.in_features = weight.shape
        own = {torch.float16: "f16", torch.bfloat16: "bf16"}.get(weight.dtype, "f32")
        self.tensor = quantize(weight, (fitting(format, self.in_features) or lookup(own)).name, device=device)
        self.bias, self.precision = layer.bias, precision
        self._weight_dtype = weight.dtype
        self.train(layer.training)
        # Where the weight is no parameter, as after pruning, the hooks ahead of a call are what computes it.
        kept = "_forward_" if isinstance(layer.weight, torch.nn.Parameter) else "_forward_hooks"
        self.__dict__.update({name: hooks for name, hooks in vars(layer).items() if name.startswith(kept)})

    @property
    def weight(self) -> Any:
        """The weight for code that looks at it. Its values are read back only if they are used."""
        return _Weight(self.tensor, self._weight_dtype)

    def forward(self, input: Any) -> Any:
        if input.requires_grad and torch.is_grad_enabled():
            raise FormatError(
                "a quantized layer has no backward pass, and this input needs gradients; "
                "run the model under torch.no_grad() or torch.inference_mode()"
            )
        if not input.is_floating_point():
            raise FormatError(f"a linear layer takes floats, got {input.dtype}")
        if input.shape[-1:] != (self.in_features,):
            raise ShapeError(f"this layer takes {self.in_features} features, got shape {tuple(input.shape)}")
        bias = None if self.bias is None else self.bias.detach().cpu()  # a parameter, so it can change
        y = linear(input.detach().cpu(), self.tensor, bias, precision=self.precision)
        return torch.from_numpy(y.numpy()).to(input.device, input.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, dtype={self.tensor.dtype}"


class _Weight(torch.Tensor):  # type: ignore[misc]
    """Has a shape and a dtype, but no storage."""

    def __new__(cls, tensor: Tensor, dtype: Any) -> Any:
        weight = torch.Tensor._make_wrapper_subclass(cls, tensor.shape, dtype=dtype)
        weight.source = tensor
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) in (
            torch.Tensor.dtype,
            torch.Tensor.shape,
            torch.Tensor.device,
        ):
            return super().__torch_function__(function, types, args, kwargs)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            cls, lambda w: torch.from_dlpack(w.source).to(w.dtype), (args, kwargs or {})
        )
        return function(*args, **kwargs)
