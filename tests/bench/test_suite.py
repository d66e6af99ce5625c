import pytest
import torch

from warpsmith.bench.operators import OPERATORS, L1Normalize
from warpsmith.bench.suite import Selection, SelectionError, select
from warpsmith.bench.targets import AS_FAST_AS_COMPILED, AS_FAST_AS_EAGER, SWEEP_FLOOR
from warpsmith.measure.roofline import Roofline

H100 = Roofline(3000, 67, 52, 400, 780, 780)


def names(**options):
    return [workload.case.name for workload in select(Selection(**options))]


@pytest.mark.parametrize(
    ("pattern", "backward", "limit_us"),
    [
        ("32768x65535 f32", False, 5727),
        ("32768x65535 bf16", False, 2863),
        ("64x16777216", False, 2863),
        ("4x8192x8192", False, 447),
        ("8192x131072", False, 716),
        ("N=16777216", False, 358),
        ("K=32", False, 385),
        ("100% f32", False, 680),
        ("100% bf16", False, 116),
        ("262144x4096", True, 4295),
        ("64x16777216", True, 7158),
        ("logsumexp 65536x4096", True, 716),
        ("cross_entropy 16384x32000", True, 1049),
    ],
)
def test_limits(pattern, backward, limit_us):
    (workload,) = select(Selection(only=[pattern], backward=backward))
    cost = workload.case.cost(backward)
    assert max(cost.memory_us(H100), cost.compute_us(H100)) == pytest.approx(limit_us, rel=0.005)


@pytest.mark.parametrize(
    ("shape", "dim", "passes"),
    [((8, 1 << 20), 1, 2), ((8, 1 << 21), 1, 3), ((1 << 17, 64), 0, 2), ((1 << 18, 64), 0, 3)],
)
def test_the_sweep_counts_a_second_read_of_rows_too_long_for_the_chip(shape, dim, passes):
    case = L1Normalize(shape, (dim,), counts_second_read=True)
    assert case.cost(False).bytes == passes * case.input_bytes


def test_patterns_narrow_by_word_and_widen_by_repetition():
    assert names(only=["L1 bf16"]) == ["l1_normalize 32768×65535 dim 1 bf16"]
    assert len(names(only=["l1 bf16", "logsumexp 50257"])) == 2
    assert {name.split()[-1] for name in names(only=["f16"], sweep=True)} == {"f16"}
    with pytest.raises(SelectionError, match="--list"):
        names(operators=["logsumexp"], only=["edges"])


def test_baselines_name_real_workloads():
    baselines = {t.baseline for w in select(Selection()) for t in w.targets if t.baseline}
    assert baselines
    assert baselines <= set(names())


def test_the_portable_path_need_only_match_eager():
    assert {w.targets for w in select(Selection(portable=True))} == {(AS_FAST_AS_EAGER,)}


def test_a_seed_fixes_the_sweep():
    assert names(sweep=True, seed=3) == names(sweep=True, seed=3) != names(sweep=True, seed=4)
    assert set(names(sweep=True, operators=["logsumexp"])) < set(names(sweep=True))


@pytest.mark.parametrize("seed", range(5))
def test_the_sweep_covers_the_range(seed):
    workloads = select(Selection(sweep=True, seed=seed))
    softmax, _, losses, _, _, l1, lse, sampling, mixtures, readout, _ = (
        [w.case for w in workloads if w.case.operator == operator] for operator in OPERATORS
    )

    def extent(cases, field):
        return min(getattr(c, field) for c in cases), max(getattr(c, field) for c in cases)

    assert len({w.case.name for w in workloads}) == len(workloads) >= 150
    assert max(w.case.input_bytes for w in workloads) <= 2 << 30
    for cases in l1, lse:
        assert extent(cases, "row_length") == (2, 1 << 24)
        assert {case.layout for case in cases} == {"contiguous", "transposed", "sliced"}
        assert {case.dtype for case in cases} == {torch.float32, torch.float16, torch.bfloat16}
    assert {case.dims for case in lse} == {(0,), (1,), (0, 2)}
    assert (extent(sampling, "d"), extent(sampling, "k")) == ((1, 512), (1, 256))
    assert 490_000 < max(case.k * case.d for case in mixtures) <= 500_000
    assert (extent(readout, "n"), extent(readout, "edges")) == ((5, 2000), (2, 100))
    assert extent(readout, "d") == extent(readout, "h") == (20, 512)
    assert sum(SWEEP_FLOOR in w.targets for w in workloads) > 40
    assert 50 < sum(AS_FAST_AS_COMPILED in w.targets for w in workloads) < 70
    for cases in softmax, losses:
        assert len({case.vocabulary for case in cases}) == 10
        assert (
            64 <= min(case.tokens for case in cases) < max(case.tokens for case in cases) <= 16384
        )


def test_programs_have_targets_against_eager_and_are_chosen_by_name():
    workloads = select(Selection(programs=True, backward=True))
    assert len(workloads) == 7
    assert {target.metric for w in workloads for target in w.targets} == {"vs_eager"}
    assert names(programs=True, only=["crf"]) == ["program CRF T=128 B=32 K=17 f32"]
    with pytest.raises(SelectionError, match="-k"):
        names(programs=True, sweep=True)


def test_the_backend_times_each_function_one_way_against_inductor():
    forward, backward = (select(Selection(backend=True, backward=way)) for way in (False, True))
    assert sum(w.case.cost(False).bytes > 0 for w in forward) == 22
    assert not {w.case.name for w in forward} & {w.case.name for w in backward}
    assert {t.metric for w in (*forward, *backward) for t in w.targets} == {"vs_compiled"}
    assert names(backend=True, only=["batch"]) == ["backend batch norm 64×64×512×512 f32"]
    for clash in ({"programs": True}, {"sweep": True}, {"operators": ["softmax"]}):
        with pytest.raises(SelectionError, match="--backend"):
            names(backend=True, **clash)
