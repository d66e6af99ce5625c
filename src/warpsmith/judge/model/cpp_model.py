"""The `ModelNew` of a solution that is a .cu or .cpp file."""

from typing import Any

import torch

from warpsmith.common.source import Source
from warpsmith.compiler.inline import load_solution
from warpsmith.judge.verdict import Failure, Status


def model_class(source: Source, reference: Any) -> type:
    """The problem's `Model`, with the file's `forward` in place of its own."""
    module, line = load_solution(source)
    function: Any = getattr(module, "forward", None)
    if function is None:
        hint = 'Export the function to call: m.def("forward", &your_function);'
        fault = source.at(line, "The module has no function forward.", hint)
        raise Failure(Status.COMPILE_ERROR, fault.message, [fault])

    class ModelNew(reference):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._weight_slots = _weight_slots(self)

        def forward(self, *inputs: Any) -> Any:
            try:
                return function(*inputs, *[held[key] for held, key in self._weight_slots.values()])
            except TypeError as error:
                if "incompatible function arguments" not in str(error):
                    raise
            given = ", ".join([*(type(value).__name__ for value in inputs), *self._weight_slots])
            message = f"forward does not fit the problem, which passes ({given})"
            hint = "It takes the inputs, then the model's parameters, then its buffers."
            raise Failure(Status.COMPILE_ERROR, f"{message}.", [source.at(line, message, hint)])

    return ModelNew


def _weight_slots(model: Any) -> dict[str, tuple[dict[str, Any], str]]:
    """Where each parameter and buffer is kept.

    Walking the modules in every call would count as the solution's time, and a list of the tensors
    would go stale when `to` replaces them.
    """
    if not isinstance(model, torch.nn.Module):
        return {}
    slots = {}
    for table, named in (
        ("_parameters", model.named_parameters),
        ("_buffers", model.named_buffers),
    ):
        for name, _ in named():
            owner, _, key = name.rpartition(".")
            slots[name] = getattr(model.get_submodule(owner), table), key
    return slots
