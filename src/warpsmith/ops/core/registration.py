"""Makes a forward and a backward pass behave like one of PyTorch's own operators."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpsmith.ops.core.derivatives import BackwardCall, FormulaCall, as_tuple
from warpsmith.ops.core.routes import inside_func_grad, is_direct, is_plain, records_gradient
from warpsmith.runtime.fast_path import FastPaths

_LIBRARY = torch.library.Library("warpsmith", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

Function = Callable[..., Any]


@dataclass(frozen=True)
class Pass:
    """One direction of an operator. The two functions take the same arguments."""

    run: Function
    allocate: Function
    """Makes the outputs without filling them, and so serves fake tensors too."""
    batched: int = 0
    """This many leading arguments may share extra leading dimensions, which the outputs then get
    too. Over any other argument, vmap loops."""
    ranks: Sequence[int] = ()
    """Or else the rank of every argument without its leading dimensions, if those broadcast."""


def register(
    name: str,
    *,
    inputs: str,
    constants: str = "",
    options: str = "",
    outputs: Sequence[str],
    side_outputs: Sequence[str] = (),
    kept: Sequence[str] = (),
    forward: Pass,
    backward: Pass,
    definition: Function,
    saves_inputs: bool = True,
    composite: bool = False,
) -> Function:
    """Registers `warpsmith::{name}` and `warpsmith::{name}_backward`, and returns the first.

    `inputs` (tensors), `constants` (tensors that get no gradient) and `options` (the rest) are in
    PyTorch's schema syntax. With all three as `arguments`, the passes are

        forward(*arguments) -> (*outputs, *side_outputs)
        backward(*gradients of outputs, *kept, *arguments, needs) -> gradients of inputs

    Side outputs carry no gradient, and `kept` names the results that the backward pass reads. The
    gradient of an unused output is None. `needs` says which inputs want one; the others get an
    empty tensor. Higher derivatives come from `definition(*kept, *arguments) -> outputs`,
    which must take no gradient from `kept`.

    Without `saves_inputs`, the backward pass gets no inputs, so their memory is free sooner. Then
    `definition` is that pass itself in plain PyTorch, less `needs`. The passes of a
    `composite` operator call other operators. They serve every device, and get no fast path, whose
    recording would keep their temporaries alive.
    """
    results = [*outputs, *side_outputs]
    kept_places = [results.index(k) for k in kept]
    arguments = ", ".join(filter(None, (inputs, constants, options)))
    input_count, tensor_count = inputs.count("Tensor"), arguments.count("Tensor")
    saved_count = tensor_count if saves_inputs else 0
    received = [f"Tensor? grad_{output}" for output in outputs] + [f"Tensor {k}" for k in kept]
    backward_arguments = ", ".join((*received, arguments if saves_inputs else options))
    backward_count = len(received) + saved_count
    key = "CompositeExplicitAutograd" if composite else "CUDA"

    def replayed(run: Function, count: int) -> Function:
        return run if composite else _with_fast_paths(run, count)

    def by_definition(arguments: Sequence[Any], needs: Sequence[bool]) -> BackwardCall:
        kind = BackwardCall if saves_inputs else FormulaCall
        return kind(definition, arguments, needs, len(outputs), len(kept))

    def setup_second(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, inputs[:backward_count], inputs[backward_count:])

    def second_derivatives(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs = (*ctx.saved_tensors, *ctx.options[:-1]), ctx.options[-1]
        found = by_definition(saved, needs).second_derivatives(cotangents)
        return tuple(map(found.get, range(len(saved) + 1)))

    schema = f"{backward_arguments}, bool[] needs"
    backward_operator = _define(f"{name}_backward", schema, input_count, backward, key)
    dispatched_backward = _differentiable(backward_operator, setup_second, second_derivatives)
    # The dispatcher vets each new kind of gradient: some, such as batched ones, have no storage.
    gradients = replayed(dispatched_backward, backward_count)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = as_tuple(output)
        if side_outputs:
            ctx.mark_non_differentiable(*values[len(outputs) :])
        tensors = (*[values[i] for i in kept_places], *inputs[:saved_count])
        _save(ctx, tensors, inputs[tensor_count:])

    def first_derivatives(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, grads = ctx.needs_input_grad, grads[: len(outputs)]
        if all(grad is None for grad in grads):
            return (None,) * len(needs)
        saved, wanted = (*grads, *ctx.saved_tensors, *ctx.options), needs[:input_count]
        if forward_ad._current_level >= 0:  # The kernels would drop the gradients' tangents.
            found: Any = by_definition(saved, wanted).gradients()
        else:
            found = as_tuple(gradients(*saved, wanted))
        return tuple([found[i] if needed else None for i, needed in enumerate(needs)])

    operator = _define(name, arguments, len(results), forward, key)
    dispatched = _differentiable(operator, setup_context, first_derivatives)
    run = replayed(forward.run, tensor_count)
    undispatched = _undispatched(name, run, setup_context, first_derivatives)

    def call(*arguments: Any) -> Any:
        tensors = [tensor for tensor in arguments[:tensor_count] if tensor is not None]
        if not is_plain(*tensors):
            return dispatched(*arguments)
        return (undispatched if records_gradient(*tensors) else run)(*arguments)

    return call


def register_result(named_tuple: type) -> None:
    """Lets `torch.export.save` store a program that returns one."""
    name = f"warpsmith.{named_tuple.__name__}"
    torch.utils._pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def gradients_like(inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor, ...]:
    """Uninitialised contiguous gradients, empty where none is needed."""
    lead = next(tensor for tensor in inputs if tensor is not None)
    return tuple(
        tensor.new_empty(tensor.shape) if needed and tensor is not None else lead.new_empty(0)
        for tensor, needed in zip(inputs, needs, strict=True)
    )


def _define(name: str, arguments: str, result_count: int, implementation: Pass, key: str) -> Any:
    returns = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    _LIBRARY.define(f"{name}({arguments}) -> {returns}", tags=_TAGS)
    _LIBRARY.impl(name, implementation.run, key)
    operator = getattr(torch.ops.warpsmith, name).default
    torch.library.register_fake(operator, implementation.allocate, lib=_LIBRARY)
    torch.library.register_vmap(operator, _vmap_rule(operator, implementation), lib=_LIBRARY)
    return operator


def _differentiable(operator: Any, setup_context: Function, backward: Function) -> Function:
    """torch.func.grad needs an autograd.Function; all else is best served by the operator."""
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_LIBRARY)
    function: Any = type(
        operator.name().replace("::", "_"),
        (torch.autograd.Function,),
        {
            "generate_vmap_rule": True,
            "forward": staticmethod(lambda *arguments: operator(*arguments)),
            "setup_context": staticmethod(setup_context),
            "backward": staticmethod(backward),
        },
    )

    def call(*arguments: Any) -> Any:
        return (function.apply if inside_func_grad() else operator)(*arguments)

    return call


def _with_fast_paths(run: Function, tensor_count: int) -> Function:
    """For a function whose first arguments are tensors or None."""
    fast_paths = FastPaths()

    def call(*arguments: Any) -> Any:
        given = [tensor is not None for tensor in arguments[:tensor_count]]
        tensors = tuple(itertools.compress(arguments, given))
        options = (*given, *arguments[tensor_count:])
        if found := fast_paths.replay(tensors, options):
            return found[0] if len(found) == 1 else tuple(found)
        if is_direct(*tensors):
            return fast_paths.record(tensors, options, lambda: run(*arguments))
        return run(*arguments)

    return call


def _undispatched(
    name: str, run: Function, setup_context: Function, backward: Function
) -> Function:
    """The forward pass under autograd alone, at a fraction of the dispatcher's cost."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"warpsmith_{name}", (torch.autograd.Function,), methods)
    apply: Function = function.apply
    return apply


def _save(ctx: Any, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.options = options


def _vmap_rule(operator: Any, implementation: Pass) -> Function:
    batched = implementation.batched

    def rule(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        dims = [dim if isinstance(dim, int) else None for dim in in_dims]
        moved = [a if d is None else a.movedim(d, 0) for a, d in zip(arguments, dims, strict=True)]

        def call_on(function: Function, pick: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
            picked = (a if d is None else pick(a) for a, d in zip(moved, dims, strict=True))
            return as_tuple(function(*picked))

        if info.batch_size == 0:
            examples = call_on(implementation.allocate, lambda a: a.new_empty(a.shape[1:]))
            results = tuple(example.new_empty((0, *example.shape)) for example in examples)
        elif implementation.ranks:
            leading = [
                value.ndim - rank - (dim is not None)
                for value, rank, dim in zip(moved, implementation.ranks, dims, strict=True)
            ]
            for i, dim in enumerate(dims):
                if dim is not None:  # The mapped dimension goes before all that broadcast.
                    moved[i] = moved[i][(slice(None), *[None] * (max(leading) - leading[i]))]
            results = as_tuple(operator(*moved))
        elif all(dim is None for dim in dims[batched:]):
            for i, value in enumerate(moved[:batched]):
                if value is not None and dims[i] is None:
                    moved[i] = value.expand(info.batch_size, *value.shape)
            results = as_tuple(operator(*moved))
        else:
            calls = [call_on(operator, itemgetter(i)) for i in range(info.batch_size)]
            results = tuple(torch.stack(parts) for parts in zip(*calls, strict=True))
        return (results[0], 0) if len(results) == 1 else (results, (0,) * len(results))

    return rule
