import torch

import warpsmith as ws
from warpsmith.bench.operators.reduction import Reduction
from warpsmith.bench.targets import LITTLE_MEMORY, Target
from warpsmith.bench.workload import Case, Cost, Workload


class LogSumExp(Reduction):
    operator = "logsumexp"
    logarithms = frozenset({0})
    keeps_shape = False
    takes_several_dims = True

    def ours(self, *inputs: torch.Tensor) -> torch.Tensor:
        return ws.logsumexp(inputs[0], self.dims if len(self.dims) > 1 else self.dims[0])

    def plain(self, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.logsumexp(inputs[0], self.dims)

    def cost(self, backward: bool) -> Cost:
        output_bytes = self.input_bytes // self.row_length
        if backward:  # Reads x, the output and its gradient, and writes the gradient of x.
            return Cost(self.read_bytes + 2 * output_bytes + self.input_bytes)
        return Cost(self.read_bytes + output_bytes)

    @classmethod
    def standard(cls) -> list[Workload]:
        large = [
            cls((4, 8192, 8192), (0,)),
            cls((8192, 131072), (1,), torch.bfloat16),
            cls((8192, 50257), (1,)),
            cls((65536, 4096), (0,)),
        ]
        targets = Target("limit_share", 0.95), LITTLE_MEMORY
        small_targets = Target("vs_eager", 5), Target("launches", 1)
        return [
            *(Workload(case, targets, (Target("limit_share", 0.90),)) for case in large),
            Workload(cls((4, 10, 32), (0,)), small_targets, timer="loop"),
        ]

    @classmethod
    def quick(cls) -> list[Case]:
        return [cls((4, 1024, 1024), (0,)), cls((64, 50257), (1,), torch.bfloat16)]
