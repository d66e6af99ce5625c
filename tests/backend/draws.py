"""Random functions of the kind that the backend takes, as source text, with inputs for them."""

import math
import random
from typing import NamedTuple

import torch

DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
# These keep their arguments' range and conditioning, so that any chain of them can be checked.
UNARY = (
    "-{0}",
    "{0}.abs()",
    "{0} * 0.7",
    "{0} / 1.5 + 0.25",
    "{0}.tanh()",
    "{0}.sigmoid()",
    "{0}.erf()",
    "{0}.sin()",
    "{0}.clamp(-3, 3).exp() / 4",
    "{0}.square().log1p()",
    "({0} * {0} + 1).rsqrt()",
    "({0}.abs() + 1) ** 0.7",
    "F.silu({0})",
    "F.softplus({0})",
)
BINARY = (
    "{0} + {1}",
    "{0} - {1}",
    "{0} * {1}",
    "{0} / ({1}.abs() + 1)",
    "torch.where(mask, {0}, {1})",
)
TO_LINES = (
    "{0}.mean(dims, True)",
    "{0}.sum(dims, True) / length",
    "{0}.amax(dims, True)",
    "{0}.amin(dims, True)",
    "{0}.var(dims, keepdim=True)",
    "({0} - {0}.mean(dims, True)).square().mean(dims, True)",
    "torch.linalg.vector_norm({0}, 2, dims, True) / length**0.5",
    "torch.linalg.vector_norm({0}, 1, dims, True) / length",
    "{0}.logsumexp(dims, True) / 4",
)
TO_LINES_ALONG_ONE = (
    "{0}.gather(dims[0], index)",
    "{0}.log_softmax(dims[0]).gather(dims[0], index) / 4",
    "({0}.softmax(dims[0]) * {1}).sum(dims, True)",
    "({0}.softmax(dims[0]) * {0}.log_softmax(dims[0])).sum(dims, True) / 4",
)
TO_ELEMENTS_ALONG_ONE = (
    "{0}.softmax(dims[0])",
    "({0} / 0.8).softmax(dims[0])",
    "{0}.log_softmax(dims[0]) / 4",
    "{0}.masked_fill(mask, -1e4).softmax(dims[0])",
    "{0}.scatter(dims[0], index, 0.5)",
)


class Draw(NamedTuple):
    source: str
    inputs: list[torch.Tensor]

    @property
    def function(self):
        scope = {"torch": torch, "F": torch.nn.functional}
        exec(self.source, scope)
        return scope["function"]


def draw(seed, device, lengths, gaps=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape, dims = _shape(rng, lengths, gaps)
    line = [1 if dim in dims else size for dim, size in enumerate(shape)]
    dtype, one = rng.choice(DTYPES), len(dims) == 1
    plain = rng.random() < 0.5 or not (one or gaps)
    # No operand that is broadcast along a line may span its gaps.
    spanned = [1 if gaps and dim == dims[0] else size for dim, size in enumerate(shape)]
    inputs = {
        "x": _tensor(rng, shape, dtype, device, plain),
        "y": _tensor(rng, shape, rng.choice((dtype, dtype, torch.float32)), device, plain),
        "z": _tensor(rng, [rng.choice((1, size)) for size in spanned], dtype, device, plain),
        "mask": torch.rand([rng.choice((1, size)) for size in spanned], device=device) < 0.3,
        "index": torch.randint(shape[dims[0]], line, device=device),
    }
    length = math.prod(shape[dim] for dim in dims)
    body = [f"dims, length = {dims}, {length}", "x, y, z = wide(x), wide(y), wide(z)"]
    elements, lines = ["x"], []

    def assign(names, templates, *args):
        names.append(f"v{len(body)}")
        body.append(f"{names[-1]} = {rng.choice(templates).format(*args)}")

    def map_elements(least):
        for _ in range(rng.randint(least, 2)):
            other = rng.choice(["y", "z", *elements, *lines[-1:] * 4])
            assign(elements, rng.choice((UNARY, BINARY, BINARY)), elements[-1], other)

    map_elements(0)
    for _ in range(rng.randint(1, 3)):
        source = rng.choice(elements[-2:])
        if one and rng.random() < 0.25:
            assign(elements, TO_ELEMENTS_ALONG_ONE, source)
        assign(lines, TO_LINES + TO_LINES_ALONG_ONE * one * bool(lines), source, "y")
        if rng.random() < 0.4:
            assign(lines, UNARY + BINARY[:-1], lines[-1], rng.choice(lines))
        map_elements(0)
    results = [lines[-1], *rng.sample(lines + elements[1:], 1), *elements[1:][-1:]]
    results = dict.fromkeys([lines[0], *results[: rng.randint(1, 3)]])
    body.append(f"return {', '.join(f'{name}.to(dtype)' for name in results)},")
    head = [
        "def wide(t):",
        "    return t.to(torch.promote_types(t.dtype, torch.float32))",
        f"def function({', '.join(inputs)}):",
        "    dtype = x.dtype",
    ]
    return Draw("\n".join([*head, *(f"    {line}" for line in body)]), list(inputs.values()))


def _shape(rng, lengths, gaps):
    rank = rng.randint(3 if gaps else 1, 4)
    count = 1 if rank == 1 or rng.random() < 0.75 else 2
    first = rng.choice((rank - count, rank - count, rng.randint(0, rank - count)))
    dims = (0, rank - 1) if gaps else tuple(range(first, first + count))
    shortest, longest = lengths
    length = round(shortest * (longest / shortest) ** rng.random())
    shape = [rng.choice((1, 2, 3, 5, 8)) for _ in range(rank)]
    shape[dims[-1]] = rng.choice((length, 8 * (length // 8 + 1)))
    while math.prod(shape) > 24 * longest:
        shape[rng.choice([dim for dim in range(rank) if dim != dims[-1]])] = 2
    return shape, dims


def _tensor(rng, shape, dtype, device, plain):
    """Unless it is plain, it may be permuted, padded, strided or off 16-byte boundaries."""
    if plain:
        return torch.randn(shape, device=device).to(dtype)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    *outer, inner = (shape[dim] for dim in order)
    start, step = rng.choice((0, 0, 1, 8)), rng.choice((1, 1, 1, 2))
    whole = torch.randn(*outer, start + inner * step, device=device).to(dtype)
    return whole[..., start::step].permute([list(order).index(d) for d in range(len(shape))])
