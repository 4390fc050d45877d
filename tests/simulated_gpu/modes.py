"""The two torch modes that make CPU tensors behave as CUDA tensors."""

from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu.device import PinnedAllocation, allocation_of, pinning_of, storage_of, tensors_in

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_PROPERTIES = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
_FROM_HOST_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_LARGEST_TO_POISON = 1 << 22


class Placement(TorchFunctionMode):
    """Answers questions about devices, and turns moves between them into copies."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, _, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            is_asked = func.__self__ in _PROPERTIES and allocation_of(args[0])
            return _PROPERTIES[func.__self__] if is_asked else func(*args)
        if name == "device" and args and isinstance(args[0], int):
            return func("cuda", args[0])
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if (method := getattr(self, f"_{name}", None)) and args and isinstance(args[0], Tensor):
            return method(*args, **kwargs)

        device, pins = kwargs.get("device"), kwargs.pop("pin_memory", False)
        if device is None and _device.CURRENT_DEVICE and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        on_device = (
            any(map(allocation_of, tensors_in((*args, *kwargs.values())))) if device is None else is_cuda(device)
        )
        if on_device and device is not None:
            kwargs["device"] = CPU
        if on_device and func in _FROM_HOST_DATA and not isinstance(args[-1], Tensor):
            return self._to(func(*args, **kwargs), CUDA)
        if on_device and func is torch.as_tensor:
            return self._to(args[0], CUDA, kwargs.get("dtype"))
        state = gpu.thread
        before, state.creates_on_device = state.creates_on_device, on_device
        try:
            result = func(*args, **kwargs)
        finally:
            state.creates_on_device = before
        if pins:
            storage_of(result).pinning = PinnedAllocation(gpu, result.nbytes)
        return result

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], int):
            args = (CUDA, *args[1:])
        if args and isinstance(args[0], Tensor):
            args = (CUDA if allocation_of(args[0]) else args[0].device, args[0].dtype, *args[1:])
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = CUDA
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and (device.type == "meta" or tensor.is_meta):
            return tensor.to(CPU if is_cuda(device) else device, dtype)
        was_on_device = bool(allocation_of(tensor))
        on_device = was_on_device if device is None else is_cuda(device)
        if on_device == was_on_device:
            return tensor.to(dtype or tensor.dtype, copy=copy)
        with self.gpu.setting(creates_on_device=on_device, is_transfer=True):
            moved = torch.empty_like(tensor, dtype=dtype)
        if non_blocking and not on_device:
            storage_of(moved).pinning = PinnedAllocation(self.gpu, moved.nbytes)
        return moved.copy_(tensor, non_blocking)

    def _histc(self, tensor, *args, **kwargs):  # only a GPU counts integers
        with self.gpu.setting(creates_on_device=bool(allocation_of(tensor))):
            return tensor.float().histc(*args, **kwargs).to(tensor.dtype)

    def _register_post_accumulate_grad_hook(self, tensor, hook):  # torch leaves a mode while it runs `backward`
        def in_this_mode(parameter):
            with self, self.gpu.setting(creates_on_device=False):
                hook(parameter)

        return tensor.register_post_accumulate_grad_hook(in_this_mode)

    def _cpu(self, tensor):
        return self._to(tensor, CPU)

    def _cuda(self, tensor, device=None, non_blocking=False):
        return self._to(tensor, CUDA, non_blocking=non_blocking)

    def _pin_memory(self, tensor):
        if allocation_of(tensor):
            self.gpu.fail("a CUDA tensor cannot be pinned")
        if not pinning_of(tensor):
            tensor = tensor.clone()
            storage_of(tensor).pinning = PinnedAllocation(self.gpu, tensor.nbytes)
            self.gpu.counts["bytes_pinned"] += tensor.nbytes
        return tensor

    def _is_pinned(self, tensor):
        return bool(pinning_of(tensor))

    def _numpy(self, tensor, force=False):
        if allocation_of(tensor) and not force:
            self.gpu.fail("a CUDA tensor cannot be converted to NumPy")
        return _arrived(self.gpu, self._cpu(tensor)).numpy(force=force)

    def ___array__(self, tensor, dtype=None):
        return self._numpy(tensor).astype(dtype or self._numpy(tensor).dtype, copy=False)

    def _tolist(self, tensor):
        return _arrived(self.gpu, self._cpu(tensor)).tolist()


class Execution(TorchDispatchMode):
    """Checks, counts and records each operator that runs on the device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        state, operator = gpu.thread, func.overloadpacket
        if state.is_transfer:  # the empty tensor that a move fills
            return run(gpu, func, args, kwargs, [], [], False) if state.creates_on_device else func(*args, **kwargs)
        if func.namespace == "evomerge":  # an operator written in Python, whose own calls are the ones that count
            with self, Placement(gpu), gpu.setting(creates_on_device=False):
                return torch._library.custom_ops.OPDEFS[func.name()]._init_fn(*args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        on_host = [_arrived(gpu, tensor) for tensor in tensors if not allocation_of(tensor)]
        if operator is aten.lift_fresh and state.creates_on_device and args[0].dim():  # a list used as an index
            gpu.wait()
            gpu.allocate(storage_of(args[0]))
        if func.is_view or (len(on_host) == len(tensors) and (tensors or not state.creates_on_device)):
            return func(*args, **kwargs)

        if operator is aten.copy_ and on_host:
            return self._transfer(func, *args, **kwargs)
        indices = tensors_in(args[1]) if operator in _INDEXING else []
        for tensor in on_host:
            if any(tensor is index for index in indices):  # torch uploads it
                gpu.wait()
            elif tensor.dim() and not tensor.is_meta:
                gpu.fail(f"{func} expected all tensors to be on the same device")
        if indices:
            waits = any(index.dtype == torch.bool for index in indices)
        else:
            waits = _waits(func) and kwargs.get("output_size") is None
        if waits:
            gpu.wait()
        written = tensors_in(
            [kwargs.get(name) if place >= len(args) else args[place] for place, name in _written(func)]
        )
        result = run(gpu, func, args, kwargs, tensors, written, is_kernel=operator not in _EMPTY)
        if operator in _EMPTY and result.is_floating_point() and result.numel() <= _LARGEST_TO_POISON:
            result.fill_(torch.nan)
        return result

    def _transfer(self, copy, target, source, non_blocking=False):
        gpu, is_upload = self.gpu, bool(allocation_of(target))
        pinning = pinning_of(source if is_upload else target)
        stream, blocks = gpu.thread.stream, not (non_blocking and pinning)
        if blocks:
            gpu.wait()
        run(gpu, copy, (target, source), {}, [source], [target], is_kernel=False)
        if is_upload:
            gpu.queue([], [allocation_of(target)])
            gpu.counts.update(bytes_uploaded=source.nbytes, blocking_uploads=blocks)
        else:
            gpu.queue([allocation_of(source)], [])
        if blocks:
            gpu.awaited[stream] = stream.queued
        elif not is_upload:
            pinning.written = stream, stream.queued
        return target


def run(gpu, function, args, kwargs, tensors, written, is_kernel=True):
    """Runs one operator on the device. `tensors` are all that it is given, and `written` those that it changes."""
    capture = gpu.thread.capture
    recorded = capture and capture.before(args, kwargs, written)
    result = function(*args, **kwargs)
    given = [storage_of(tensor) for tensor in (*tensors, *written)]
    created = [each for each in tensors_in([result]) if not each.is_meta and storage_of(each) not in given]
    for tensor in created:
        if not allocation_of(tensor):
            gpu.allocate(storage_of(tensor))
    if capture:
        capture.after(function, recorded, result)
    elif is_kernel:
        gpu.queue(*([*filter(None, map(allocation_of, each))] for each in (tensors, (*written, *created))))
        if not gpu.thread.is_compiled:
            gpu.counts["launches"] += 1
            gpu.counts["bytes_touched"] += sum(tensor.nbytes for tensor in (*tensors, *created))
    return result


@contextmanager
def modes(gpu):
    """torch's modes hold for one thread only."""
    if gpu.thread.has_modes:
        yield
        return
    with gpu.setting(has_modes=True), Execution(gpu), Placement(gpu):
        yield


@contextmanager
def without_modes():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _arrived(gpu, tensor):
    pinning = pinning_of(tensor)
    if pinning and pinning.written and gpu.awaited[pinning.written[0]] < pinning.written[1]:
        gpu.fail("the host read a download without waiting for it")
    return tensor


@cache
def _waits(func):
    """Whether the operator's value or its result's size depends on the data, which the host must then fetch."""
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags))


@cache
def _written(func):
    arguments = enumerate(func._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]
