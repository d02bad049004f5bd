"""An accelerator for machines that have none: its tensors keep their data on the CPU, and obey CUDA's rules.

It also refuses float64, as MPS does. A backend cannot be unregistered, so it lives in a process of its own.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from unittest import mock

import pytest
import torch
from torch.utils import backend_registration

from tokengraft.pipeline.system.runtime import Runtime

if not hasattr(backend_registration, "_DummyBackendModule"):
    pytest.skip("This torch cannot register a device from Python.", allow_module_level=True)

NAME = "standin"
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m")
# The part of CUDA's autocast lists that language models meet.
_AUTOCAST = {
    torch.bfloat16: ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"),
    torch.float32: ("layer_norm", "softmax.int", "log_softmax.int", "pow.Tensor_Scalar", "rsqrt", "exp", "log"),
}
_libraries = []  # a library's kernels go when it does


class DeviceTensor(torch.Tensor):
    made = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device=None, requires_grad=False):
        if device is None:  # accelerate moves a parameter by calling its type
            return torch.nn.Parameter(held, requires_grad)
        if held.dtype == torch.float64:
            raise TypeError("The device has no float64.")
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device
        )
        tensor.held = held
        DeviceTensor.made += 1
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if _is_composite(op):  # inference mode hands these over whole
            return op.decompose(*args, **(kwargs or {}))
        return _run(op, *args, **(kwargs or {}))

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, values):
        torch.Tensor.data.__set__(self, values)
        self.held = values.held

    def numpy(self):
        raise TypeError(f"Can't convert a {self.device} tensor to numpy.")

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"{self.held} on {self.device}"


@cache
def _is_composite(op):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _mapped(change, value):
    return type(value)([_mapped(change, part) for part in value]) if isinstance(value, list | tuple) else change(value)


def _run(op, *args, **kwargs):
    given = []

    def unwrapped(value):
        if isinstance(value, torch.Tensor | torch.Generator):
            given.append(value)
        return value.held if isinstance(value, DeviceTensor) else value

    plain, options = _mapped(unwrapped, args), {name: _mapped(unwrapped, value) for name, value in kwargs.items()}
    device = next((value.device for value in given if isinstance(value, DeviceTensor)), None)
    if wanted := kwargs.get("device"):
        device, options["device"] = torch.device(NAME, wanted.index or 0) if wanted.type == NAME else wanted, "cpu"
    if op not in (aten.copy_.default, aten._to_copy.default):
        _check(op, args, kwargs, [value for value in given if isinstance(value, torch.Generator) or not wanted], device)
    if op is aten.histc.default:  # CUDA's takes integers too, and transformers counts on that
        return DeviceTensor(op(plain[0].float(), *plain[1:], **options).to(plain[0].dtype), device)
    result = op(*plain, **options)

    def wrapped(value):
        if not isinstance(value, torch.Tensor):
            return value
        if op._schema.is_mutable:
            for tensor in given:
                if getattr(tensor, "held", tensor) is value:
                    if (tensor.shape, tensor.stride()) != (value.shape, value.stride()):
                        torch.Tensor.data.__set__(tensor, DeviceTensor(value, device))
                    return tensor
        if op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False):
                return DeviceTensor(value, device)
        return DeviceTensor(value, device) if device.type == NAME else value

    return _mapped(wrapped, result)


def _check(op, args, kwargs, given, device):
    """From the CPU an op may only read a 0-dim tensor, or the indices into a tensor on the device."""
    written = kwargs.get("out", args[0] if op._schema.is_mutable else None)
    indices = args[1] if op.overloadpacket in _INDEXING and args[0].device == device else ()
    for value in given:
        is_readable = isinstance(value, torch.Tensor) and value.is_cpu and value is not written
        if value.device != device and not (is_readable and (not value.dim() or any(value is i for i in indices))):
            raise RuntimeError(f"Expected all tensors to be on the same device; {op} got {device} and {value.device}.")


def _copy_from(source, destination, non_blocking=False):
    """`torch.tensor(..., device=)` copies without asking the subclass."""
    getattr(destination, "held", destination).copy_(getattr(source, "held", source))
    return destination


def _autocast(op, dtype, *args, **kwargs):
    def cast(value):
        return value.to(dtype) if isinstance(value, DeviceTensor) and value.is_floating_point() else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return op(*_mapped(cast, args), **kwargs)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


def _install():
    def overload(name):
        packet, _, variant = name.partition(".")
        return getattr(getattr(aten, packet), variant or "default")

    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallbacks])
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    for name in _FACTORIES:
        kernels.impl(name, partial(_run, overload(name)), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for dtype, names in _AUTOCAST.items():
        for name in names:
            kernels.impl(name, partial(_autocast, overload(name), dtype), "AutocastPrivateUse1")
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that tied weights stay tied, as on CUDA
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.empty_cache = lambda: None  # it has no allocator
    torch.set_num_threads(1)


def _call(function, args):
    choose, before = Runtime.choose, DeviceTensor.made

    def stand_in(device="auto", *precision):
        return Runtime(torch.device(NAME), choose("cpu", *precision).dtype)

    with mock.patch.object(Runtime, "choose", stand_in):
        result = function(*args)
    assert DeviceTensor.made > before, "nothing ran on the device"
    return result


class StandIn(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), _install)

    def __call__(self, function, *args):
        """`function(*args)`, in a process where `Runtime.choose` always picks the stand-in."""
        return self.submit(_call, function, args).result()
