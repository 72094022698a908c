"""Running the linear layers of a PyTorch model here. This is the one module that imports torch."""

import weakref
from copy import copy as shallow_copy
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.substitutes import fitting
from cera_wgpu.formats.table import Format, lookup
from cera_wgpu.ops.checks import is_fast
from cera_wgpu.ops.linear import linear
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, array, from_blocks, quantize, resolve_device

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
    if format.integral:
        raise FormatError(f"weights cannot be quantized to {format}")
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

    _host_copy: "_HostCopy | None" = None
    _exports: "tuple[_Export, ...]" = ()
    _weights: "tuple[weakref.ref[_Weight], ...]" = ()  # those that `weight` has given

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
        """The dequantized weight, read back only if it is used. What is written to it is quantized."""
        weight = _Weight(self, self._weight_dtype)
        self._weights = (*(ref for ref in self._weights if ref() is not None), weakref.ref(weight))
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            return
        if getattr(value, "layer", None) is self:
            return
        before = shallow_copy(self)
        self.assign(value)
        if isinstance(value, _Weight) and value.layer.tensor.dtype == before.tensor.dtype:
            self.tensor = array(value.layer.tensor, device=before.tensor.device)  # not quantized again
        # As a parameter that was replaced, an earlier `weight` keeps its values and can be put back.
        for weight in (ref() for ref in self._weights):
            if weight is not None:
                weight.layer = before
        self._weights = ()

    def assign(self, weight: Any) -> None:
        """Replaces the weight's values."""
        if (shape := getattr(weight, "shape", None)) != self.tensor.shape:
            raise ShapeError(f"this layer's weight has shape {self.tensor.shape}, got {shape}")
        self.host_weight().copy_(weight.detach())
        self.upload_changes()

    def host_weight(self) -> Any:
        """Returns the dequantized weight in host memory that `upload_changes` watches."""
        self._take_exports()
        self._host_copy = self._host_copy or _HostCopy(self._dequantized(self.tensor))
        return self._host_copy.share()

    def upload_changes(self) -> None:
        """Quantizes the rows that were written on the host, and frees that copy once nothing else uses it."""
        self._take_exports()
        if not (copy := self._host_copy):
            return
        rows, values = copy.changed_rows()
        if not copy.shared:
            self._host_copy = None
        if len(rows):
            old = self.tensor
            new = quantize(values, old.dtype, device=old.device)
            blocks = np.frombuffer(old.to_blocks(), np.uint8).reshape(len(old), -1).copy()
            blocks[rows] = np.frombuffer(new.to_blocks(), np.uint8).reshape(len(rows), -1)
            self.tensor = from_blocks(blocks, old.dtype, old.shape, device=old.device)
            copy.mark_uploaded()

    def _take_exports(self) -> None:
        """Applies what was written to the weight in a `state_dict()`."""
        if exports := self._exports:
            self._exports = ()
            for export in exports:
                if (values := export.written()) is not None:
                    self.assign(values)
            self._exports = tuple(export for export in exports if export.in_use)

    def _dequantized(self, tensor: Tensor) -> Any:
        return torch.from_dlpack(tensor).to(self._weight_dtype)

    def __getstate__(self) -> dict[str, Any]:
        self.upload_changes()
        return {**super().__getstate__(), "_host_copy": None, "_exports": (), "_weights": ()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Saves floats, as nn.Linear does. The metadata gets the blocks, as quantizing again can differ."""
        self.upload_changes()
        export = _Export(self._dequantized(self.tensor))
        destination[prefix + "weight"], self._exports = export.share(), (*self._exports, export)
        blocks = torch.from_numpy(np.frombuffer(self.tensor.to_blocks(), np.uint8).copy())
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})[self.tensor.dtype] = blocks
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if (weight := state.pop(prefix + "weight", None)) is not None:
            self.assign(weight)
            old, blocks = self.tensor, metadata.get(self.tensor.dtype)
            if blocks is not None and len(blocks) == old.nbytes:
                saved = from_blocks(blocks.cpu().numpy(), old.dtype, old.shape, device=old.device)
                if torch.equal(self._dequantized(saved), weight.to("cpu", self._weight_dtype)):
                    self.tensor = saved
        super()._load_from_state_dict(state, prefix, metadata, *rest)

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
        self.upload_changes()
        bias = None if self.bias is None else self.bias.detach().cpu()  # a parameter, so it can change
        y = linear(input.detach().cpu(), self.tensor, bias, precision=self.precision)
        return torch.from_numpy(y.numpy()).to(input.device, input.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, dtype={self.tensor.dtype}"


class _HostCopy:
    """A weight's floats on the host. Writes are found by comparing, as `.data` and `.numpy()` tell nobody."""

    def __init__(self, values: Any) -> None:
        self._dtype = values.dtype
        self._bytes = values.contiguous().view(torch.uint8).numpy()
        self._views: list[weakref.ref[Any]] = []
        self.mark_uploaded()

    def share(self) -> Any:
        """Returns a torch tensor over this memory."""
        view = self._bytes.view()  # it lives as long as the tensor or any alias of it
        self._views = [*(ref for ref in self._views if ref() is not None), weakref.ref(view)]
        return torch.from_numpy(view).view(self._dtype)

    @property
    def shared(self) -> bool:
        return any(ref() is not None for ref in self._views)

    def changed_rows(self) -> tuple[Any, Any]:
        """Returns the numbers and the values of the rows that were written since the last upload."""
        rows = np.flatnonzero((self._bytes != self._uploaded).any(axis=1))
        return rows, torch.from_numpy(self._bytes).view(self._dtype)[rows]

    def mark_uploaded(self) -> None:
        self._uploaded = self._bytes.copy()


class _Export:
    """A weight in a state dict, which may be kept for long. So writes are counted, not found by comparing."""

    def __init__(self, values: Any) -> None:
        self._dtype, self._bytes = values.dtype, values.contiguous().view(torch.uint8).numpy()
        self._writes = 0

    def share(self) -> Any:
        self._view = weakref.ref(view := self._bytes.view())
        with torch.inference_mode(False):  # in which tensors count nothing
            shared = torch.from_numpy(view).view(self._dtype)
            self._counter = shared.detach()
            self._counter.data = torch.empty(0, dtype=self._dtype)  # it shares the count, but not the memory
        return shared

    @property
    def in_use(self) -> bool:
        return self._view() is not None

    def written(self) -> Any:
        """Returns the values if they were written since the last call, and else None."""
        before, self._writes = self._writes, self._counter._version  # noqa: SLF001
        return torch.from_numpy(self._bytes).view(self._dtype) if self._writes != before else None


class _Weight(torch.Tensor):  # type: ignore[misc]
    """Has a shape and a dtype, but no storage. An operation on it runs on its layer's host copy."""

    def __new__(cls, layer: QuantizedLinear, dtype: Any) -> Any:
        # PyTorch has no public way to make a tensor without storage.
        weight = cls._make_wrapper_subclass(cls, layer.tensor.shape, dtype=dtype)
        weight.layer = layer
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
        used = []

        def on_host(weight: _Weight) -> Any:
            values = weight.layer.host_weight()
            used.append((weight.layer, values, values.data_ptr()))
            return values

        args, kwargs = tree_map_only(cls, on_host, (args, kwargs or {}))
        result = function(*args, **kwargs)
        del args, kwargs  # so that a copy which the result does not share is freed below
        while used:
            layer, values, address = used.pop()
            if values.data_ptr() != address:  # as after `weight.data = other`
                layer.assign(values)
            del values
            layer.upload_changes()
        return result
