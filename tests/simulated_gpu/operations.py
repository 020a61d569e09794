"""torch's operations on CUDA tensors, computed by its CPU kernels under CUDA's rules."""

import weakref
from functools import cache, partial

import torch
from torch import Tensor

from tests.simulated_gpu import runtime
from tests.simulated_gpu.device import gpu
from tests.simulated_gpu.memory import Block, hooks, host_view, new_tensor

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_LIBRARIES = []  # a registration ends with its library
# While only bytes are counted, so many integers, or so many floats, are computed all the same.
_STILL_COMPUTED = 1 << 22, 1 << 10
_BY_CUBLAS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addmv}
_TAKE_CPU_INDICES = {aten.index, aten._index_put_impl_}
# Where CUDA has a form that the CPU lacks.
_ON_CPU = {
    aten.histc.default: lambda x, *bins: aten.histc(x.float(), *bins).to(x.dtype),
    aten.mm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    aten.mm.dtype_out: lambda a, b, dtype, out: out.copy_(a.to(dtype) @ b.to(dtype)),
    aten._softmax.out: lambda x, dim, _, out: out.copy_(x.softmax(dim, out.dtype)),
    aten._log_softmax.out: lambda x, dim, _, out: out.copy_(x.log_softmax(dim, out.dtype)),
    aten._softmax_backward_data.out: lambda gradient, y, dim, _, grad_input: grad_input.copy_(
        aten._softmax_backward_data(gradient, y, dim, y.dtype)
    ),
}


def _each(change, value):
    """`value` with `change` applied to every tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: _each(change, part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_each(change, part) for part in value)
    return value


def _tensors(value):
    found = []
    _each(found.append, value)
    return found


def _as_read(tensor):
    """CUDA reads pinned memory when the work runs, and other host memory when it is submitted."""
    if tensor.is_cuda:
        return host_view(tensor)
    return tensor if gpu.idle or hooks().is_pinned(tensor.data_ptr()) else tensor.clone()


def _on_meta(tensor):
    if not (tensor.is_cuda or tensor.dim()):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _like(tensor):
    return new_tensor(tensor.shape, tensor.stride(), tensor.dtype)


def _submit(operation, work, tensors, touches_host=False):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.is_cuda]
    if operation.overloadpacket in _BY_CUBLAS:
        addresses.append(runtime.cublas_workspace().data_ptr())
    if gpu.capturing:
        gpu.capture.used |= {weakref.ref(Block.live[address]): operation for address in addresses}

    def run():
        gpu.note(operation.name(), addresses, milliseconds=0.5)
        if work:
            work()

    if gpu.idle and not touches_host:
        with gpu.lock, torch.inference_mode():
            run()
    else:
        gpu.submit(run)


def _is_computed(tensors):
    return gpu.computes or all(t.numel() <= _STILL_COMPUTED[t.is_floating_point()] for t in tensors)


def _copy(target, source, non_blocking=False):
    gpu.check()
    source = torch.as_tensor(source)
    host = next((tensor for tensor in (target, source) if not tensor.is_cuda), None)
    pinned = host is not None and hooks().is_pinned(host.data_ptr())
    if host is not None and gpu.capturing and not pinned:
        raise RuntimeError("Cannot copy from or to unpinned CPU tensors during CUDA graph capture")
    written = host_view(target) if target.is_cuda else target
    small_transfer = host is not None and host.numel() <= _STILL_COMPUTED[0]
    computed = small_transfer or _is_computed([target, source])
    work = partial(written.copy_, _as_read(source)) if computed else None
    _submit(aten.copy_.default, work, [target, source], pinned)
    if host is not None and not (non_blocking and (pinned or host is source)):
        gpu.wait()
    return target


@cache
def _outputs_of(operation):
    """The place and the name of each argument that the operation writes to."""
    arguments = enumerate(operation._schema.arguments)
    return [(at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write]


def _with_tensors(operation, args):
    """torch hands a Python kernel plain numbers, where it had wrapped them as tensors."""
    return [
        torch.tensor(value, device=CPU)
        if isinstance(value, int | float) and argument.type.kind() == "TensorType"
        else value
        for argument, value in zip(operation._schema.arguments, args)
    ]


def _check_as_cuda_does(operation, args, tensors):
    if operation.overloadpacket in _TAKE_CPU_INDICES:
        tensors = args[:1]
    if any(not tensor.is_cuda and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if operation is aten.native_layer_norm.default and len({t.dtype for t in tensors}) > 1:
        raise RuntimeError("CUDA's layer_norm takes its input and its weights in one type")


def _any_operation(operation, *args, **kwargs):
    gpu.check()
    if operation.is_view or operation.overloadpacket is aten.set_:  # these only change metadata
        return operation.redispatch(_CPU_KERNEL, *args, **kwargs)
    args = _with_tensors(operation, args)
    tensors = _tensors([args, kwargs])
    _check_as_cuda_does(operation, args, tensors)
    on_cpu = _ON_CPU.get(operation, operation)
    written = [args[at] if at < len(args) else kwargs[name] for at, name in _outputs_of(operation)]

    def shapes():
        return on_cpu(*_each(_on_meta, args), **_each(_on_meta, kwargs))

    def bound():
        return partial(on_cpu, *_each(_as_read, args), **_each(_as_read, kwargs))

    if written:
        if not all(tensor.numel() for tensor in _tensors(written)):
            for tensor, sized in zip(_tensors(written), _tensors(shapes())):
                _resize(tensor, sized.shape)
        _submit(operation, bound() if _is_computed(tensors) else None, tensors)
        returned = written[: len(operation._schema.returns)]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

    if _needs_values(operation, args):
        gpu.wait()
        return _each(lambda result: _copy(_like(result), result, True), bound()())
    if gpu.idle and gpu.computes:  # the quick way to the shapes
        values = bound()()
        results, compute = _each(_like, values), lambda: values
    else:
        results, compute = _each(_like, shapes()), bound()
    targets, tensors = _each(host_view, _tensors(results)), tensors + _tensors(results)

    def work():
        for target, value in zip(targets, _tensors(compute()), strict=True):
            target.copy_(value)

    _submit(operation, work if _is_computed(tensors) else None, tensors)
    return results


def _needs_values(operation, args):
    """Whether its result is a Python value, or has a shape that depends on the data."""
    if operation is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}


def _empty(size, dtype=None, memory_format=None, **_):
    return _like(torch.empty(size, dtype=dtype, device=META, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return new_tensor(size, stride, dtype or torch.get_default_dtype())


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        resized = _empty(size, tensor.dtype, memory_format)
        if kept := min(tensor.numel(), resized.numel()):
            resized.view(-1)[:kept] = tensor.reshape(-1)[:kept]
        tensor.set_(resized.untyped_storage(), 0, resized.shape, resized.stride())
    return tensor


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Where CUDA would take a fused kernel, the CPU's is taken: neither keeps the scores."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(
            ~attn_mask, -torch.inf
        )
    flash = gpu.capability >= (8, 0) and query.itemsize == 2 and attn_mask is None
    grouped, uneven = options.get("enable_gqa"), query.shape[-1] != value.shape[-1]
    if dropout_p or uneven or query.dim() != 4 or (grouped and not flash):
        unfused = aten._scaled_dot_product_attention_math
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    fused, scale = aten._scaled_dot_product_flash_attention_for_cpu, options.get("scale")
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def install():
    hooks()
    named, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _LIBRARIES.extend((named, others))
    others.fallback(_any_operation, "CUDA")
    named.impl("empty.memory_format", _empty, "CUDA")
    named.impl("empty_strided", _empty_strided, "CUDA")
    named.impl("resize_", _resize, "CUDA")
    named.impl("copy_", _copy, "CUDA")
    for key in ("CUDA", "AutogradCUDA"):
        named.impl("scaled_dot_product_attention", _attention, key)
    # torch would compose these of other operations, and so take more memory than a GPU does.
    for operation in (aten.native_layer_norm.default,):
        named.impl(operation, partial(_any_operation, operation), "CUDA")
