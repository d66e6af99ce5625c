"""`ws.distributed`, in real processes on loopback. One launch serves all the cases of a backend."""

import math
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import warpsmith as ws

from .. import cases, references
from ..checks import (
    as_tuple,
    assert_accurate,
    cast,
    cotangents_for,
    forward_backward,
    same_bits,
    track,
)

pytestmark = pytest.mark.slow

SHARDED = ("x", "samples", "values", "log_weights", "logits")
UNEVEN = (250, 0, 51)


class Case(NamedTuple):
    function: str
    inputs: dict
    dim: int  # The sharded one.
    shards: tuple = UNEVEN
    ranks: tuple = ()  # A group other than the world.
    backward: bool = True
    options: tuple = ()

    @property
    def keywords(self):
        return {"dim": self.dim} if self.function == "logsumexp" else dict(self.options)

    @property
    def is_estimate(self):
        return self.function in ("importance_sampling", "self_normalize")

    @property
    def reference(self):
        return partial(getattr(references, self.function), **self.keywords)

    @property
    def cotangents(self):
        cotangents = cotangents_for(self.reference(*self.inputs.values()))
        if self.is_estimate:
            cotangents[1] /= 128  # About `ess`, whose gradient would drown the others.
        return cotangents

    def members(self, world_size):
        return self.ranks if self.ranks and world_size > 1 else range(world_size)

    def shard(self, name, tensor, index, world_size):
        if name not in SHARDED or world_size == 1:
            return tensor
        return tensor.split(self.shards, self.dim)[index].clone()


def edited(inputs, **changes):
    for name, (index, value) in changes.items():
        inputs[name][index] = value
    return inputs


@cache
def all_cases():
    torch.manual_seed(0)
    f32, bf16, inf, nan = torch.float32, torch.bfloat16, math.inf, math.nan
    first, last = slice(250), slice(250, None)

    def logits(shape=(9, 301), dtype=f32, offset=0.0):
        return {"x": cases.randn(shape, dtype, "cpu", 2) + offset}

    def sampling(shape=(301, 16), dtype=f32):
        return cases.sampling_inputs(shape, 3, dtype, "cpu")

    def weighted(shape=(301, 16), dtype=f32):
        return cases.weighted_inputs(shape, dtype, "cpu")

    def tokens(dtype=f32, offset=0.0):
        labels = torch.tensor([0, 249, 250, 300, -100, 17, 299, 1, 260])
        return {"logits": logits(dtype=dtype, offset=offset)["x"], "labels": labels}

    names = ("logsumexp", "importance_sampling", "self_normalize", "token_log_probs")
    lse, estimate, normalize, vocabulary = (partial(Case, name) for name in names)
    own_proposals = sampling()
    own_proposals["q_mu"] = own_proposals["q_mu"] + torch.randn(2, 16) / 9
    far = weighted()
    far["log_weights"] -= 1000
    return {
        "logsumexp even": lse(logits((9, 300)), 1, (100, 100, 100)),
        "logsumexp uneven": lse(logits(), -1),
        "logsumexp middle": lse(logits((2, 301, 5)), 1, (0, 1, 300)),
        "logsumexp to a scalar": lse(logits((301,)), 0),
        "logsumexp bfloat16": lse(logits(dtype=bf16), 1),
        "logsumexp float64": lse(logits(dtype=torch.float64), 1),
        "logsumexp far from zero": lse(logits(offset=-1000), 1),
        "logsumexp masked with -1e9": lse(logits(offset=-1e9), 1),
        "logsumexp float16 zeros": lse({"x": torch.zeros(70000).half()}, 0, (40000, 0, 30000)),
        "logsumexp masked shard": lse(edited(logits(), x=((0, first), -inf)), 1),
        "logsumexp masked row": lse(edited(logits(), x=(0, -inf)), 1),
        "logsumexp inf": lse(edited(logits(), x=((0, -1), inf)), 1, backward=False),
        "logsumexp nan": lse(edited(logits(), x=((0, -1), nan)), 1, backward=False),
        "logsumexp all empty": lse(logits((9, 0)), 1, (0, 0, 0)),
        "logsumexp subgroup": lse(logits(), 1, (250, 51), ranks=(0, 2)),
        "sampling even": estimate(sampling((300, 16)), 0, (100, 100, 100)),
        "sampling uneven": estimate(sampling(), 0),
        "sampling batched": estimate(sampling((2, 301, 16)), 1, (0, 1, 300)),
        "sampling batched parameters": estimate(own_proposals, 0),
        "sampling bfloat16": estimate(sampling(dtype=bf16), 0),
        "sampling subgroup": estimate(sampling(), 0, (250, 51), ranks=(1, 2)),
        "weighted uneven": normalize(weighted(), 0),
        "weighted batched": normalize(weighted((2, 301, 16)), 1),
        "weighted bfloat16": normalize(weighted(dtype=bf16), 0),
        "weighted far from zero": normalize(far, 0),
        "weighted dead shard": normalize(
            edited(weighted(), log_weights=(last, -inf), values=(last, nan)), 0
        ),
        "weighted all dead": normalize(
            edited(weighted(), log_weights=(..., -inf)), 0, backward=False
        ),
        "weighted subgroup": normalize(weighted(), 0, (250, 51), ranks=(0, 1)),
        "vocabulary uneven": vocabulary(tokens(), 1),
        "vocabulary bfloat16": vocabulary(tokens(bf16), 1, (1, 249, 51)),
        "vocabulary capped": vocabulary(tokens(), 1, options=(("softcap", 3), ("temperature", 2))),
        "vocabulary far from zero": vocabulary(tokens(offset=-1e4), 1),
        "vocabulary masked slice": vocabulary(edited(tokens(), logits=((..., last), -inf)), 1),
        "vocabulary ignored nan": vocabulary(edited(tokens(), logits=(4, nan)), 1),
        "vocabulary subgroup": vocabulary(tokens(), 1, (250, 51), ranks=(1, 2)),
    }


def calls_of(rank, world_size):
    calls = {}
    for name, case in all_cases().items():
        members, shards, keywords = case.members(world_size), None, case.keywords
        if rank in members:
            index = members.index(rank)
            shards = [case.shard(*item, index, world_size) for item in case.inputs.items()]
            if case.function == "token_log_probs":
                keywords["vocab_start"] = sum(case.shards[:index])
        calls[name] = {
            "function": case.function,
            "inputs": shards,
            "keywords": keywords,
            "cotangents": case.cotangents,
            "ranks": list(members) if case.ranks else None,
        }
    return calls


def world(backend, device, size):
    marks = [
        pytest.mark.xdist_group(f"{backend}-{device}"),
        *[pytest.mark.gpu] * (device == "cuda"),
    ]
    return pytest.param((backend, device, size), marks=marks, id=f"{backend}-{device}-{size}")


@pytest.fixture(
    scope="module",
    params=[world("gloo", "cpu", 3), world("gloo", "cuda", 3), world("nccl", "cuda", 1)],
)
def results(request, tmp_path_factory):
    """For each rank, what came of each case."""
    backend, device, size = request.param
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "NCCL_IB_DISABLE": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(ws.__file__).parents[1]), *sys.path]),
    }
    for rank in range(size):
        torch.save(calls_of(rank, size), folder / f"calls.{rank}")
    command = [sys.executable, Path(__file__).with_name("rank.py"), folder, backend, device]
    ranks = [subprocess.Popen([*command, str(r), str(size)], env=environment) for r in range(size)]
    try:
        assert [process.wait(300) for process in ranks] == [0] * size
    finally:
        for process in ranks:
            process.kill()
    return [torch.load(folder / f"results.{rank}") for rank in range(size)]


@pytest.mark.parametrize("name", list(all_cases()), ids=lambda name: name.replace(" ", "_"))
def test_ranks_agree_with_one_process(results, name):
    case = all_cases()[name]
    ranks = [results[rank][name] for rank in case.members(len(results))]
    for rank in ranks:
        assert "error" not in rank, rank["error"]
        assert rank["collectives"] == (1, 0), "one collective forward, and none backward"
        assert all(map(same_bits, rank["outputs"], ranks[0]["outputs"]))
        assert all(map(same_bits, rank["inference"], ranks[0]["inference"]))

    eager_inputs = cast(case.inputs, torch.float32) if case.is_estimate else case.inputs
    exact = forward_backward(case.reference, cast(case.inputs, torch.float64), case.cotangents)
    eager = forward_backward(case.reference, eager_inputs, case.cotangents)
    tolerance = 3e-5 if case.function == "importance_sampling" else 1e-5  # |log p| is near 25.
    fields = {"logsumexp": None, "token_log_probs": ws.TokenLogProbs._fields}
    assert ranks[0]["fields"] == fields.get(case.function, ("mean", "ess", "log_evidence"))
    count = len(as_tuple(ranks[0]["outputs"]))
    for outputs in (ranks[0]["outputs"], ranks[0]["inference"]):
        for index, output in enumerate(outputs):
            floor = math.sqrt(output.numel()) if index == count - 1 else 0
            assert output.dtype == eager[index].dtype
            assert_accurate(output, exact[index], eager[index], tolerance=tolerance, floor=floor)

    for index, argument in enumerate(track(case.inputs)[1] if case.backward else ()):
        parts = [rank["gradients"][index] for rank in ranks]
        # A parameter that every rank holds gets each rank's own share, for the caller to sum.
        whole = torch.cat(parts, case.dim) if argument in SHARDED else sum(parts)
        assert_accurate(whole, exact[count + index], eager[count + index], tolerance=tolerance)
