"""Makes a forward and a backward pass behave like one of PyTorch's own operators."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpsmith.ops.core.derivatives import BackwardCall, FormulaCall, as_tuple
from warpsmith.ops.core.routes import inside_func_grad, is_direct, is_plain, records_gradient
from warpsmith.runtime.fast_path import FastPaths, attached

_LIBRARY = torch.library.Library("warpsmith", "FRAGMENT")
# For exact strides, Inductor would copy every tensor whose rows it has padded, such as logits.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)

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
    output_count = len(outputs)
    kept_places = [results.index(k) for k in kept]
    arguments = ", ".join(filter(None, (inputs, constants, options)))
    input_count, tensor_count = inputs.count("Tensor"), arguments.count("Tensor")
    saved_count = tensor_count if saves_inputs else 0
    received = [f"Tensor? grad_{output}" for output in outputs] + [f"Tensor {k}" for k in kept]
    backward_arguments = ", ".join((*received, arguments if saves_inputs else options))
    backward_count = len(received) + saved_count
    key = "CompositeExplicitAutograd" if composite else "CUDA"

    def by_definition(arguments: Sequence[Any], needs: Sequence[bool]) -> BackwardCall:
        kind = BackwardCall if saves_inputs else FormulaCall
        return kind(definition, arguments, needs, output_count, len(kept))

    def setup_second(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, inputs[:backward_count], inputs[backward_count:])

    def second_derivatives(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs = (*ctx.saved_tensors, *ctx.options[:-1]), ctx.options[-1]
        found = by_definition(saved, needs).second_derivatives(cotangents)
        return tuple(map(found.get, range(len(saved) + 1)))

    schema = f"{backward_arguments}, bool[] needs"
    backward_operator = _define(f"{name}_backward", schema, input_count, backward, key)
    dispatched_backward = _differentiable(backward_operator, setup_second, second_derivatives)
    backward_paths = FastPaths()

    def gradients(tensors: tuple[Tensor | None, ...], options: tuple[Any, ...]) -> Any:
        given, kind = _without_absent(tensors, options)
        if found := backward_paths.replay(given, kind):
            return found
        if not is_direct(*given):
            return as_tuple(dispatched_backward(*tensors, *options))
        run = partial(backward.run, *tensors, *options)
        return as_tuple(run() if composite else backward_paths.record(given, kind, run))

    def to_save(tensors: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        return [*map(results.__getitem__, kept_places), *tensors[:saved_count]]

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = as_tuple(output)
        if side_outputs:
            ctx.mark_non_differentiable(*values[output_count:])
        _save(ctx, to_save(inputs, values), inputs[tensor_count:])

    def first_derivatives(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, grads = ctx.needs_input_grad, grads[:output_count]
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(needs)
        tensors, wanted = grads + ctx.saved_tensors, needs[:input_count]
        if forward_ad._current_level >= 0:  # The kernels would drop the gradients' tangents.
            found: Any = by_definition((*tensors, *ctx.options), wanted).gradients()
        else:
            found = gradients(tensors, (*ctx.options, wanted))
        # Under vmap, a constant that another operator made may seem to need a gradient.
        unused = [None] * (len(needs) - input_count)
        return (*[found[i] if needed else None for i, needed in enumerate(wanted)], *unused)

    operator = _define(name, arguments, len(results), forward, key)
    dispatched = _differentiable(operator, setup_context, first_derivatives)

    # Plain tensors skip the dispatcher: the pass runs first, and a node then adopts its results.
    def adopt(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results, options = arguments[-1]
        _save(ctx, to_save(arguments, results), options)
        return tuple(results[:output_count])

    add_node = _undispatched(name, adopt, first_derivatives)

    def attach(
        present: Sequence[bool], options: Any, tensors: Sequence[Any], results: list[Tensor]
    ) -> list[Tensor]:
        if len(tensors) < tensor_count:
            rest = iter(tensors)
            tensors = [next(rest) if is_given else None for is_given in present]
        results[:output_count] = add_node(*tensors, (results, options))
        return results

    def run_plainly(given: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> Sequence[Tensor]:
        if not records_gradient(*given):
            return as_tuple(forward.run(*arguments))
        with torch.set_grad_enabled(False):
            results = list(as_tuple(forward.run(*arguments)))
        present = [tensor is not None for tensor in arguments[:tensor_count]]
        return attached(partial(attach, present, arguments[tensor_count:]), given, results)

    forward_paths = FastPaths()

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return dispatched(*arguments)
        given, kind = _without_absent(arguments[:tensor_count], arguments[tensor_count:])
        found: Any = forward_paths.replay(given, kind)
        if not found:
            if not is_plain(*given):
                return dispatched(*arguments)
            run = partial(run_plainly, given, arguments)
            found = run() if composite else forward_paths.record(given, kind, run)
        return found[0] if len(found) == 1 else tuple(found)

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


def _without_absent(tensors: tuple[Any, ...], options: Any) -> tuple[tuple[Tensor, ...], object]:
    """A call as fast paths take it: the tensors that are not None, and what else sets it apart."""
    for tensor in tensors:
        if tensor is None:
            present = [tensor is not None for tensor in tensors]
            return tuple(itertools.compress(tensors, present)), (*present, options)
    return tensors, options


def _undispatched(name: str, forward: Function, backward: Function) -> Function:
    """Adds a node to the autograd graph, at a fraction of the dispatcher's cost. It skips the
    Python half of `Function.apply` too, which serves torch.func alone."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"warpsmith_{name}", (torch.autograd.Function,), methods)
    apply: Function = super(torch.autograd.Function, function).apply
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
