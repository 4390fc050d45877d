"""Stand-ins for torch.compile and for launching a Triton kernel."""

import torch

from simulated_gpu.device import SHARED_MEMORY, allocation_of, storage_of, tensors_in
from simulated_gpu.modes import run, without_modes

_NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable."
_TRITON_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}
_TRITON_TYPES[torch.int64] = "i64"


def compile_function(gpu, function, **_):
    """The function runs as written, but counts as one launch that reads each argument once."""

    def compiled(*args, **kwargs):
        with without_modes():
            tensors = {storage_of(each): each for each in tensors_in(args)}.values()
        if any(each.is_cuda and each.dtype == torch.bfloat16 for each in tensors) and gpu.card.capability < 80:
            return function(*args, **kwargs)  # Inductor skips the frame, and raises nothing
        if not gpu.card.has_c_compiler:
            raise torch._dynamo.exc.TorchDynamoException(_NO_COMPILER)
        gpu.counts.update(launches=1, compiled_calls=1, bytes_touched=sum(each.nbytes for each in tensors))
        with gpu.setting(is_compiled=True):
            return function(*args, **kwargs)

    return compiled


def launch_triton(gpu, kernel, *args, grid, warmup, num_warps, num_stages, **constants):
    """Triton's interpreter is too slow for whole searches, so a plain formula takes the kernel's arguments."""
    if not gpu.card.has_c_compiler:
        raise RuntimeError(_NO_COMPILER)
    named = dict(zip(kernel.arg_names, args, strict=False))
    with without_modes():
        tensors = tensors_in(args)
        if not all(map(allocation_of, tensors)):
            gpu.fail("a Triton kernel was given a host tensor")
        cached = named["key"], named["value"]
        is_dense = all(each.is_contiguous() for each in tensors if not any(each is other for other in cached))
        if not is_dense or any(each.stride() != (constants["KEY_STRIDE"], constants["WIDTH"], 1) for each in cached):
            gpu.fail("the attention kernel was given a tensor with other strides than it assumes")
        if gpu.card.compiles_triton:
            _build(gpu, kernel, named, constants, {"num_warps": num_warps, "num_stages": num_stages})
        run(gpu, _attention, (), named | constants, tensors, [named["output"]])
    gpu.counts["triton_launches"] += 1


def _build(gpu, kernel, named, constants, options):
    import triton
    from triton.backends.compiler import GPUTarget

    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for place, (name, value) in enumerate(named.items()):
        if isinstance(value, torch.Tensor):
            signature[name], aligned[place,] = f"*{_TRITON_TYPES[value.dtype]}", [["tt.divisibility", 16]]
        elif value is not None:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
    constants = constants | {name: None for name, value in named.items() if value is None}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    needed = triton.compile(source, GPUTarget("cuda", gpu.card.capability, 32), options).metadata.shared
    gpu.counts["triton_builds"] += 1
    if needed > (limit := SHARED_MEMORY[gpu.card.capability]):
        raise triton.OutOfResources(needed, limit, "shared memory")


def _attention(query, key, value, output, rows, counts, ends, positions, sinks, first, scale, WINDOW, SOFTCAP, **_):
    blocks, slots = len(counts), torch.arange(int(counts.max()))
    visible = (slots < counts[:, None])[:, None]
    rows = rows[:, : len(slots)].long() * visible[:, 0]
    if ends is None:
        distance = (counts[:, None] - 1 - slots)[:, None]
    else:
        nodes, seen = first + torch.arange(len(query)).view(blocks, -1, 1), rows[:, None]
        visible, distance = visible & (seen <= nodes) & (nodes < ends[seen]), positions[nodes] - positions[seen]
    visible = visible & (distance < WINDOW) if WINDOW else visible
    grouped = query.float().view(blocks, -1, key.shape[1], query.shape[1] // key.shape[1], query.shape[2])
    scores = torch.einsum("bqhgw,bkhw->hgbqk", grouped, key[rows].float()) * scale
    scores = (scores / SOFTCAP).tanh() * SOFTCAP if SOFTCAP else scores
    values = value[rows].float().where((slots < counts[:, None])[..., None, None], 0)
    scores = scores.where(visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.float().view(*scores.shape[:2], 1, 1, 1))
    mixed = torch.einsum("hgbqk,bkhw->bqhgw", (scores - total).exp(), values)
    output.copy_(mixed.reshape(output.shape))
