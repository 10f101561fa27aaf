"""Replaces torch's own CUDA kernels, which carry no PTX for the emulator to run, with its CPU kernels.

The emulator's device addresses are host addresses. So an op waits for the current stream, and no other, and
then works on CPU tensors that lie over its operands. A wait cannot be captured in a graph, so a capture may
hold only our kernels, Triton's and plain copies.
"""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from emulator import cuda

HOST = torch.device("cpu")
# These launch no kernel.
_KEPT = (
    *("empty", "resize_", "set_", "is_set_to", "record_stream", "is_pinned", "_pin_memory"),
    *("_efficientzerotensor", "_local_scalar_dense"),
)
_LIBRARY = torch.library.Library("aten", "IMPL")


def replace():
    # Their libraries hold kernels of the same kind.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, name = qualified.split("::")
            if namespace == "aten" and not name.startswith(_KEPT):
                packet, _, overload = name.partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not op.is_view:
                    _LIBRARY.impl(name, _SPECIAL.get(op) or functools.partial(_on_host, op), "CUDA")
        _LIBRARY.impl("copy_", _copy, "CUDA")


def _on_host(op, *arguments, **keywords):
    leaves = tree_leaves((arguments, keywords))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), keywords.get("device"))
    assert not torch.cuda.is_current_stream_capturing(), f"{op} is torch's own, so it cannot be captured"
    twins = {id(tensor): _host_twin(tensor) for tensor in tensors}
    originals = {id(twins[id(tensor)]): tensor for tensor in tensors}

    def to_host(leaf):
        return HOST if isinstance(leaf, torch.device) else twins.get(id(leaf), leaf)

    def to_device(result):
        if not isinstance(result, torch.Tensor):
            return result
        tensor = originals.get(id(result))
        if tensor is None:
            tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
        elif tensor.shape != result.shape:
            tensor.resize_(result.shape)
        else:
            return tensor
        _host_twin(tensor).copy_(result)
        return tensor

    return tree_map(to_device, op(*tree_map(to_host, arguments), **tree_map(to_host, keywords)))


def _host_twin(tensor):
    """An empty tensor gets a storage of its own, since an op may resize it to hold a result."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
    storage = tensor.untyped_storage()
    # Reading a byte waits for the stream, and makes the emulator map memory that it has not used yet.
    _current_stream(tensor).read(storage.data_ptr(), 1, "uint8")
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), HOST, storage.nbytes())
    twin = torch.empty(0, dtype=tensor.dtype, device=HOST)
    twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_neg(twin, tensor.is_neg())
    return twin


def _current_stream(tensor):
    return cuda.Stream(tensor.device.index, handle=torch.cuda.current_stream(tensor.device).cuda_stream)


def _copy(destination, source, non_blocking=False):
    """Between like, contiguous tensors of one device, torch queues a copy and launches no kernel."""
    pair = (destination, source)
    kinds = {(one.device, one.dtype, one.shape, one.is_neg()) for one in pair}
    if len(kinds) > 1 or not source.numel() or not all(one.is_contiguous() for one in pair):
        return _on_host(torch.ops.aten.copy_.default, destination, source)
    _current_stream(source).copy(destination.data_ptr(), source.data_ptr(), source.nbytes)
    return destination


def _softmax(scores, axis, half_to_float):
    """The CPU's kernel cannot widen its result."""
    return _on_host(torch.ops.aten._softmax.default, scores.float() if half_to_float else scores, axis, False)


_SPECIAL = {torch.ops.aten._softmax.default: _softmax}
