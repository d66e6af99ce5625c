"""The pass over one graph: it decides about each reduction, and replaces the regions that win."""

from dataclasses import dataclass, field

from torch.fx import Graph, Node

from warpsmith.backend.cost import estimate
from warpsmith.backend.finding.nodes import example, is_reduction, is_view, name_of
from warpsmith.backend.finding.regions import Region, find_region, positions
from warpsmith.backend.ir.values import UnsupportedError
from warpsmith.backend.rewriting import program_of, replace
from warpsmith.ops.core.routes import has_kernels
from warpsmith.runtime import gpu

_OTHER_REDUCTIONS = ("argmax", "argmin", "prod")


@dataclass
class Decision:
    """What became of one region."""

    operations: tuple[str, ...]
    shape: str
    """Of the tensor that it reduces."""
    reason: str | None = None
    """Why it was left to Inductor. None if it was taken."""
    kernels: tuple[str, ...] = ()
    bytes_moved: int = 0
    inductor_bytes: int = 0
    """Both are the cost model's estimates."""
    source: str = field(default="", repr=False)
    backward: bool = False

    @property
    def taken(self) -> bool:
        return self.reason is None


def fuse(graph: Graph, force: bool = False) -> list[Decision]:
    """With `force`, it takes every region that it can, whatever the cost model says."""
    decisions, order = [], positions(graph)
    decided: set[Node] = set()
    for seed in list(filter(is_reduction, order)):
        if seed in decided:
            continue
        decision, region = _try(seed, order, force, maps=True)
        if region and region.outputs and not decision.taken:
            second, statistics = _try(seed, order, force, maps=False)
            if second.taken:
                decision, region = second, statistics
        decisions.append(decision)
        decided.update(region.nodes if region else ())
        if decision.taken:
            order = positions(graph)
    for node in graph.nodes:
        if name_of(node) in _OTHER_REDUCTIONS:
            decisions.append(_about(node, "no region can express it"))
        elif is_reduction(node) and node not in order:
            decisions.append(_about(node, "it follows a change in place"))
    return decisions


def _about(node: Node, reason: str | None = None) -> Decision:
    return Decision((name_of(node),), str(tuple(example(node.all_input_nodes[0]).shape)), reason)


def _try(
    seed: Node, order: dict[Node, int], force: bool, maps: bool
) -> tuple[Decision, Region | None]:
    """Replaces the seed's region if that wins."""
    tensor, region = example(seed.all_input_nodes[0]), None
    decision = _about(seed)
    try:
        if not has_kernels(tensor):
            raise UnsupportedError(f"no kernels serve {tensor.dtype} on {tensor.device.type}")
        region = find_region(seed, order, maps)
        computing = (node for node in region.nodes if name_of(node) and not is_view(node))
        decision.operations = tuple(map(name_of, computing))
        program = program_of(region)
        decision.source = str(program.policy.source)
        found = estimate(region, program, gpu.describe_gpu(tensor.device.index))
        decision.kernels, decision.bytes_moved, decision.inductor_bytes, objection = found
        if objection and not force:
            raise UnsupportedError(objection)
        replace(region, program, order)
    except UnsupportedError as error:
        decision.reason = str(error) or "the kernels can't read one of its operands"
    except RecursionError:
        decision.reason = "a chain of its operations is too long"
    return decision, region
