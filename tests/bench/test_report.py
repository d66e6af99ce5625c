import json

import matplotlib.image
import pytest

from warpsmith.bench.chart import draw_chart
from warpsmith.bench.report import Measurement, Report, Result, load_report
from warpsmith.bench.table import render
from warpsmith.bench.targets import AS_FAST_AS_EAGER, LITTLE_MEMORY, SWEEP_FLOOR, Target
from warpsmith.measure.device import GpuProperties
from warpsmith.measure.roofline import Roofline


def made_up(name, ours_us, *targets, timer="device", bound_by="memory"):
    """A result with a roofline of 90 µs, on which eager takes 400 µs."""
    measurements = {
        "ours": Measurement(time_us=ours_us, extra_bytes=1 << 20),
        "eager": Measurement(time_us=400, extra_bytes=1 << 30),
        "compiled": Measurement("out_of_memory", "out of memory"),
    }
    return Result(
        *(name, "op", name, "f32", "forward", timer, True, 1 << 20, 270_000_000, 10**9),
        limit_us=90,
        bound_by=bound_by,
        measurements=measurements,
        targets=list(targets),
    )


def report_of(*results, suite="standard"):
    properties, roofline = (
        GpuProperties("Test GPU", "sm_90", 1, 1, 1, None),
        Roofline(3000, 1, 1, 1, 1, 1),
    )
    report = Report("", "cuda:0", properties, {"torch": "2"}, roofline, suite, "kernels", False, 0)
    report.results += results
    report.judge()
    return report


@pytest.fixture
def report():
    return report_of(
        made_up("dense", 100, Target("limit_share", 0.95), LITTLE_MEMORY, Target("vs_compiled", 2)),
        made_up("sparse", 20, Target("vs_baseline", 4, baseline="dense"), bound_by="compute"),
        made_up("small", 50, Target("vs_eager", 8), timer="loop"),
    )


def test_targets_are_met_missed_or_unmeasured(report):
    verdicts = [(t.measured, t.met) for result in report.results for t in result.targets]
    assert verdicts == [(0.9, False), (1, True), (None, None), (5, True), (8, True)]


@pytest.mark.parametrize("width", [80, 200])
def test_tables(report, width):
    text = "\n".join(line.plain for line in render(report, width))
    for expected in (
        "2,700 GB/s",
        "50.0 TFLOP/s",
        "400 4.00×",
        "✗ 95% of roofline (90.0%)  ✓ ≤ 32 MiB (1.0)  ? 2× compile",
        "dense: torch.compile failed: out of memory",
        "3 met, 1 missed, 1 not measured",
        "Test GPU",
    ):
        assert expected in text


def test_a_sweep_lists_its_ten_worst_and_its_median():
    results = [made_up(f"w{us}", us, AS_FAST_AS_EAGER, SWEEP_FLOOR) for us in range(90, 111)]
    report = report_of(*results, suite="sweep")
    assert [result.name for result in report.worst()] == [f"w{us}" for us in range(110, 100, -1)]
    assert [(target.measured, target.met) for target in report.targets] == [(0.9, False)]


def test_a_stored_report_reads_back(report, tmp_path):
    report.save(tmp_path / "run.json")
    assert load_report(tmp_path / "run.json") == report
    assert json.loads(report.to_json())["results"][0]["metrics"]["vs_eager"] == 4


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 1}', '{"format": 2}'])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match="not a benchmark report"):
        load_report(tmp_path / "run.json")


@pytest.mark.parametrize("suite", ["standard", "sweep"])
def test_a_chart_is_redrawn_from_the_stored_report(report, tmp_path, suite):
    report.suite = suite
    report.save(tmp_path / "run.json")
    draw_chart(report, tmp_path / "live.png")
    draw_chart(tmp_path / "run.json", tmp_path / "stored.png")
    live, stored = (matplotlib.image.imread(tmp_path / f"{n}.png") for n in ("live", "stored"))
    assert (live == stored).all()
    assert (live[..., 0] - live[..., 2] > 0.5).any(), "nothing is drawn in our orange"
