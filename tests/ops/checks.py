"""The error bound, and the comparison of an operator's values and gradients with float64."""

import math

import torch

MIB = 2**20
TOLERANCE = 1e-5
# Eager can be wholly wrong, as when a float16 sum overflows. That must not let zeros pass.
WORST_EAGER_ERROR = 0.05


def poison_free_memory(device):
    """Fills the caching allocator's free blocks with NaN, for `torch.empty` to hand out next."""
    if torch.device(device).type != "cuda":
        return
    if torch.cuda.memory_reserved() > 1024 * MIB:
        torch.cuda.empty_cache()
    # Stock both pools first: a block fresh from the driver would hold zeros.
    stock = [torch.empty(n * MIB, dtype=torch.uint8, device=device) for n in (192, 1, 1, 1, 1)]
    del stock
    stream = torch.cuda.current_stream().cuda_stream
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] != stream or any(segment["segment_pool_id"]):
            continue
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            # The small pool serves no request over 1 MiB.
            split = segment["segment_type"] == "small" and size > MIB
            sizes += [MIB, size - MIB] if split else [size]
    # Best fit hands each block to the request of its own size, as long as all are held.
    held = [torch.empty(size, dtype=torch.uint8, device=device) for size in sorted(sizes)[::-1]]
    for block in held:
        block.fill_(0xFF)


def describe(tensor):
    layout = f" strides {tensor.stride()}" * (not tensor.is_contiguous())
    offset = f" offset {tensor.storage_offset()}" * bool(tensor.storage_offset())
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}{layout}{offset}"


def fault(actual, expected, eager=None, *, tolerance=TOLERANCE, floor=0.0):
    """Says how `actual` misses the error bound around `expected`, or returns None.

    The error is ‖actual − expected‖ / max(‖expected‖, floor). Where eager has no finite error,
    that of rounding to the dtype stands in for it: no result can do better.
    """
    if actual.shape != expected.shape:
        return f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    actual, expected = actual.detach(), expected.detach().double()
    rounded = expected.to(actual.dtype)
    finite = rounded.isfinite()
    alike = (actual == rounded) | (actual.isnan() & rounded.isnan())
    misplaced = torch.where(finite, ~actual.isfinite(), ~alike).sum().double()
    results = [actual, rounded, rounded if eager is None else eager.detach()]
    gaps = [expected, *(result.double() - expected for result in results)]
    norms = [torch.linalg.vector_norm(gap.where(finite, 0)) for gap in gaps]
    misplaced, norm, *distances = torch.stack([misplaced, *norms]).tolist()
    error, rounding, eager_error = (distance / max(norm, floor, 1e-300) for distance in distances)
    allowed = min(eager_error, WORST_EAGER_ERROR) if math.isfinite(eager_error) else 0
    bound = max(tolerance, 4 * allowed, 4 * rounding)
    if error <= bound and not misplaced:
        return None
    worst = gaps[1].abs().nan_to_num(math.inf).where(finite, math.inf).masked_fill(alike, 0)
    at = tuple(int(i) for i in torch.unravel_index(worst.argmax().cpu(), actual.shape))
    return (
        f"error {error:.2e} (bound {bound:.2e}, eager {eager_error:.2e}), "
        f"{misplaced:.0f}/{actual.numel()} wrong in inf or NaN, "
        f"worst at {at}: {actual[at].item():.7g} for {expected[at].item():.7g}"
    )


def assert_accurate(actual, expected, eager=None, **bound):
    __tracebackhide__ = True
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    if found := fault(actual, expected, eager, **bound):
        raise AssertionError(f"{describe(actual)}: {found}")


def assert_alike(actual, expected):
    """For two runs of one operator that may order their sums differently."""
    __tracebackhide__ = True
    for index, (one, other) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        found = fault(one, other, tolerance=10 * TOLERANCE, floor=0.1)
        if found or one.dtype != other.dtype:
            raise AssertionError(f"result {index}, {describe(one)} for {describe(other)}: {found}")


def same_bits(one, other):
    def bits(tensor):
        return (
            tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        )

    return one.shape == other.shape and torch.equal(bits(one), bits(other))


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def is_differentiable(name, tensor):
    return name != "edge_mask" and tensor.is_floating_point()


def cast(inputs, dtype):
    return {k: v.to(dtype) if is_differentiable(k, v) else v for k, v in inputs.items()}


def track(inputs, names=None):
    """The inputs with new leaves of the same layout in them, and those leaves, both by name."""
    names = names or [name for name, tensor in inputs.items() if is_differentiable(name, tensor)]
    leaves = {name: inputs[name].detach().requires_grad_() for name in names}
    return inputs | leaves, leaves


def cotangents_for(outputs):
    """Incoming gradients that depend on the outputs' shapes alone, and are exact in 16 bits."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(o.shape, generator=generator).bfloat16().to(o) for o in as_tuple(outputs)]


def forward_backward(function, inputs, cotangents=None, names=None):
    """The outputs, followed by the gradients of the named inputs or else of all."""
    inputs, leaves = track(inputs, names)
    outputs = as_tuple(function(*inputs.values()))
    cotangents = cotangents or cotangents_for(outputs)
    cotangents = [c.to(o.dtype) for c, o in zip(cotangents, outputs, strict=True)]
    return (*outputs, *torch.autograd.grad(outputs, list(leaves.values()), cotangents))


def check(
    function,
    reference,
    inputs,
    *,
    backward=True,
    dtype=None,
    eager_dtype=None,
    tolerance=TOLERANCE,
    logarithms=(),
    counts=(),
    gradient_floor=0.0,
    cotangent_layout=None,
    gradient_reference=None,
):
    """Holds `function(*inputs.values())` and its gradients to the error bound.

    `dtype` is that of the outputs, by default the first input's. `logarithms` lists the outputs
    whose error is measured as logarithms' is. `counts` lists those that grow with the input:
    their incoming gradient is scaled down, so that it does not drown the other outputs'.
    One line reports every result that misses.
    """
    __tracebackhide__ = True
    first = next(iter(inputs.values()))
    exact_inputs = cast(inputs, torch.float64)
    eager_inputs = cast(inputs, eager_dtype) if eager_dtype else inputs
    faults = []

    def compare(label, actual, expected, eager, expected_dtype, floor):
        if (actual.dtype, actual.device) != (expected_dtype, first.device):
            faults.append(f"{label}: {actual.dtype} on {actual.device}, not {expected_dtype}")
        elif found := fault(actual, expected, eager, tolerance=tolerance, floor=floor):
            faults.append(f"{label}: {found}")

    def compare_output(index, actual, mode=""):
        floor = math.sqrt(actual.numel()) if index in logarithms else 0.0
        label = f"output {index}{mode}"
        compare(label, actual, exact[index], eager[index], dtype or first.dtype, floor)

    with torch.no_grad():
        poison_free_memory(first.device)
        outputs = as_tuple(function(*inputs.values()))
        exact = as_tuple(reference(*exact_inputs.values()))
        eager = as_tuple(reference(*eager_inputs.values()))
    assert len(outputs) == len(exact)
    for index, output in enumerate(outputs):
        compare_output(index, output)

    if backward:
        cotangents = [torch.randn_like(o, memory_format=torch.contiguous_format) for o in outputs]
        for index in counts:
            cotangents[index] /= exact[index].clamp_min(1)
        if cotangent_layout:
            cotangents = [cotangent_layout(c) if c.ndim else c for c in cotangents]
        tracked, leaves = track(inputs)
        poison_free_memory(first.device)
        tracked_outputs = as_tuple(function(*tracked.values()))
        poison_free_memory(first.device)
        gradients = torch.autograd.grad(tracked_outputs, list(leaves.values()), cotangents)
        for index, output in enumerate(tracked_outputs):
            if not same_bits(output, outputs[index]):
                compare_output(index, output, " under autograd")
        exact_gradients, eager_gradients = (
            forward_backward(gradient_reference or reference, given, cotangents)[len(outputs) :]
            for given in (exact_inputs, eager_inputs)
        )
        for name, *results in zip(leaves, gradients, exact_gradients, eager_gradients, strict=True):
            compare(f"gradient of {name}", *results, inputs[name].dtype, gradient_floor)

    if faults:
        shown = [f"{k} {describe(v)}" for k, v in list(inputs.items())[:4] if v is not None]
        raise AssertionError(f"{', '.join(shown)} | {' | '.join(faults)}")
