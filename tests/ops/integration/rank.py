"""One process of the distributed tests: `rank.py FOLDER BACKEND DEVICE RANK WORLD_SIZE`.

It runs the calls in FOLDER/calls.RANK and writes what came of each to FOLDER/results.RANK.
"""

import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import warpsmith as ws


def run(call, group, device):
    def collectives():
        return (group or dist.group.WORLD)._get_sequence_number_for_group()

    inputs = [tensor.to(device) for tensor in call["inputs"]]
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    keywords = call["keywords"] | ({"group": group} if group else {})
    function = getattr(ws.distributed, call["function"])
    with torch.no_grad():
        inference = function(*inputs, **keywords)
    start = collectives()
    outputs = function(*inputs, **keywords)
    middle = collectives()
    fields = getattr(outputs, "_fields", None)
    outputs, inference = (outputs, inference) if fields else ([outputs], [inference])
    cotangents = [c.to(o) for c, o in zip(call["cotangents"], outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, leaves, cotangents)
    return {
        "fields": fields,
        "outputs": [output.detach().cpu() for output in outputs],
        "inference": [output.cpu() for output in inference],
        "gradients": [gradient.cpu() for gradient in gradients],
        "collectives": (middle - start, collectives() - middle),
    }


def main(folder, backend, device, rank, world_size):
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=60),
    )
    results = {}
    for name, call in torch.load(folder / f"calls.{rank}").items():
        group = dist.new_group(call["ranks"]) if call["ranks"] else None
        if call["inputs"] is not None:
            try:
                results[name] = run(call, group, device)
            except Exception:
                results[name] = {"error": traceback.format_exc()}
    torch.save(results, folder / f"results.{rank}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
