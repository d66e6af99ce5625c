import json
import shutil

import pytest

from warpsmith.common.source import Source
from warpsmith.compiler.parse.load_inline_calls import find_calls
from warpsmith.judge import Kernel, Options, Status, Verdict
from warpsmith.judge.process.task import TaskError
from warpsmith.judge.profile import Profiler, ncu, profile
from warpsmith.judge.profile.api import costly_lines, with_launches
from warpsmith.judge.profile.bottleneck import diagnose
from warpsmith.judge.profile.launch import Counters, Launch, Traffic
from warpsmith.judge.profile.specs import Specs

CPU = Options(device="cpu")
DOWN_THE_COLUMNS = "thread % rows * columns + thread / rows"
GPU = Specs(
    name="H100",
    arch="sm_90",
    multiprocessors=132,
    memory_bytes=80 << 30,
    l2_bytes=50 << 20,
    driver=None,
    peak_gbps=3352,
    shared_bytes_per_block=227 << 10,
    shared_bytes_per_sm=228 << 10,
    registers_per_sm=65536,
    threads_per_sm=2048,
    blocks_per_sm=32,
)


def launch(counters=None, **changes):
    usual = {"name": "k", "time_us": 100, "blocks": 4096, "threads": 256, "registers": 32}
    return Launch(**usual | {"shared_bytes": 0, "counters": counters} | changes)


@pytest.mark.gpu
def test_the_command_tells_a_coalesced_kernel_from_a_strided_one(
    warpsmith, code, write_problem, tmp_path
):
    problem, running = write_problem(rows=8192, columns=4096), []
    for name, index in (("coalesced", "thread"), ("strided", DOWN_THE_COLUMNS)):
        (tmp_path / f"{name}.py").write_text(code.cuda(index=index))
        running.append(warpsmith("profile", problem, tmp_path / f"{name}.py", "--json", wait=False))
    reports = [json.loads(process.communicate(timeout=900)[0]) for process in running]
    print(*reports, sep="\n")

    assert [report["status"] for report in reports] == ["pass", "pass"]
    [coalesced], [strided] = (report["kernels"] for report in reports)
    # One float a thread does not saturate the fastest memories.
    assert coalesced["bottleneck"] in ("memory bandwidth", "latency", "unknown")
    assert 0 < coalesced["share_of_limit"] < 1
    assert 0.3 < coalesced["occupancy"] <= 1
    if not shutil.which("ncu") or "ERR_NVGPUCTRPERM" in str(reports[1]["notes"]):
        pytest.skip("naming the cause needs ncu, and leave to read the GPU's counters")
    assert coalesced["bottleneck"] != "unknown"
    assert coalesced["launch"]["counters"]["loads"]["bytes_used_per_sector"] == 32
    assert strided["bottleneck"] == "uncoalesced access"
    assert "loads touch 32 sectors a request and use 4 of" in strided["explanation"]


def with_a_slow_line(code):
    slow = "float v = x[i]; for (int k = 0; k < 200; ++k) v = sqrtf(v * v + 1e-30f);  // planted"
    text = code.cuda("2 * copysignf(v, x[i]) + 1").replace(
        "  if (thread <", f"  {slow}\n  if (thread <"
    )
    return Source(text), 1 + text[: text.index("planted")].count("\n")


@pytest.mark.gpu
def test_ncu_points_to_the_planted_slow_line(judge, code, write_problem):
    solution, line = with_a_slow_line(code)
    report = profile(judge, write_problem(rows=1024, columns=1024), solution)
    print(report.summary())
    assert report.passed
    if not shutil.which("ncu") or "ERR_NVGPUCTRPERM" in str(report.notes):
        pytest.skip("naming the line needs ncu, and leave to read the GPU's counters")
    costliest = report.kernels[0].lines[0]
    assert (costliest.line, costliest.file, costliest.share > 0.5) == (line, None, True)
    assert f"at line {line}: float v" in report.summary()
    assert report.empty_kernel_us is None


@pytest.mark.gpu
def test_a_short_kernel_is_set_beside_an_empty_one(judge, code, problem):
    report = profile(judge, problem, Source(code.cuda()), profiler=Profiler.PYTORCH)
    print(report.summary())
    assert report.empty_kernel_us > 0
    assert "An empty kernel takes" in report.summary()
    assert "The roofline allows" in report.summary()


def test_sampled_lines_are_traced_to_the_solution(code):
    solution, line = with_a_slow_line(code)
    unit = find_calls(solution)[0].extension.units["cuda.cu"].text
    in_unit = 1 + unit[: unit.index("planted")].count("\n")

    def table(file, *rows):
        head = f'"File Path","{file}"\n"Function Name","_Z6affinePKfPfii"\n'
        head += '"Line No","Source","Address","Source","# Samples"\n'
        instruction = '"","","0x7fbd8325d2e0","      MUFU.RSQ R0, R1","77"\n'
        return head + "".join(f'"{n}","puts("a,")","-","-","{c}"\n{instruction}' for n, c in rows)

    launch = table("/build/cuda.cu", (in_unit - 1, 1), (in_unit, 299), (in_unit + 1, 50))
    samples = ncu.parse_samples(2 * (launch + table("/cuda/include/math.hpp", (in_unit, 150))))
    found = costly_lines("affine(float const*, float*, int, int)", samples, solution)
    assert [(costly.line, costly.share) for costly in found] == [(line, 0.598), (line + 1, 0.1)]
    assert found[0].text.startswith("float v = x[i];")
    assert costly_lines("another()", samples, solution) == ()


@pytest.mark.gpu
def test_the_pytorch_profiler_gives_each_launch(judge, code, write_problem):
    problem, solution = write_problem(rows=8192, columns=4096), Source(code.cuda())
    report = profile(judge, problem, solution, profiler=Profiler.PYTORCH)
    print(report.summary())
    [kernel] = report.kernels
    assert (report.profiler, kernel.own, kernel.occupancy) == ("pytorch", True, 1)
    assert (kernel.launch.blocks, kernel.launch.threads) == (8192 * 4096 // 256, 256)
    assert kernel.bandwidth_gbps == pytest.approx(2 * 4 * 8192 * 4096 / kernel.time_us / 1e3)


def test_on_a_cpu_the_command_gives_times(warpsmith, code, problem, tmp_path):
    (tmp_path / "loop.py").write_text(code.cpp())
    done = warpsmith("profile", problem, tmp_path / "loop.py", "--device", "cpu", "--json")
    report = json.loads(done.out)
    assert (done.code, report["format"], report["profiler"]) == (0, 1, "pytorch")
    assert [k["name"] for k in report["kernels"] if k["own"]] == ["run"]
    assert report["bandwidth_gbps"] == pytest.approx(2 * 4 * 32 * 48 / report["time_us"] / 1e3)


def test_a_wrong_solution_gets_its_verdict(judge, code, problem):
    report = profile(judge, problem, Source(code.wrong), CPU)
    assert (report.status, report.kernels, report.time_us) == (Status.WRONG, (), None)


def test_insisting_on_ncu_with_no_gpu(judge, code, problem):
    assert (
        profile(judge, problem, Source(code.right), CPU, Profiler.NCU).status is Status.UNAVAILABLE
    )


@pytest.mark.parametrize(
    ("function", "argument", "complaint"),
    [("time:sleep", 600, "ran past"), ("os:_exit", 3, "code 3"), ("math:sqrt", "x", "real number")],
)
def test_an_errand_that_fails_says_why(judge, function, argument, complaint):
    assert judge.run_task("math:sqrt", 9, CPU, 300) == 3
    with pytest.raises(TaskError, match=complaint):
        judge.run_task(function, argument, CPU, 0.2 if argument == 600 else 300)


@pytest.mark.parametrize(
    ("seen", "share", "kind"),
    [
        (launch(Counters(loads=Traffic(100, 3200, 4))), 0.9, "uncoalesced access"),
        (
            launch(Counters(loads=Traffic(9, 36, 32), stores=Traffic(9, 72, 16))),
            0.5,
            "uncoalesced access",
        ),
        (launch(Counters(loads=Traffic(100, 1600, 32))), 0.9, "memory bandwidth"),  # float4
        (launch(Counters(loads=Traffic(100, 100, 4))), 0.9, "memory bandwidth"),  # A broadcast.
        (
            launch(Counters(loads=Traffic(900, 3600, 32), stores=Traffic(1, 32, 4))),
            0.9,
            "memory bandwidth",
        ),
        (launch(Counters(local_share=0.2)), 0.1, "local memory"),
        (launch(Counters(bank_conflict_share=0.9, shared_share=0.8)), 0.1, "bank conflicts"),
        (launch(Counters(pipe_shares={"float64": 0.9})), 0.1, "arithmetic"),
        (launch(Counters(l1_share=0.9)), 0.1, "cache bandwidth"),
        (launch(Counters(l2_share=0.8, dram_share=0.1)), 0.1, "cache bandwidth"),
        (launch(Counters(l2_share=0.7, dram_share=0.6, stalls={"barriers": 9})), 0.6, "latency"),
        (launch(Counters(active_lanes=3)), 0.1, "divergence"),
        (launch(Counters(stalls={"barriers": 9})), 0.1, "latency"),
        (launch(blocks=8), 0.1, "too few blocks"),
        (launch(occupancy=0.1), 0.1, "low occupancy"),
        (launch(time_us=2), 0.1, "launch overhead"),
        (launch(), None, "unknown"),
    ],
)
def test_bottlenecks(seen, share, kind):
    assert diagnose(seen, GPU, seen.time_us, share).kind == kind


@pytest.mark.parametrize(
    ("reason", "wider_loads"),
    [("global memory", True), ("barriers", False), ("earlier arithmetic", False)],
)
def test_advice_on_latency_suits_what_the_warps_wait_for(reason, wider_loads):
    explanation = diagnose(launch(Counters(stalls={reason: 9})), GPU, 100, 0.1).explanation
    assert reason in explanation and ("float4" in explanation) == wider_loads


def test_advice_on_launches_and_blocks_needs_its_figures():
    assert "Fusing" not in diagnose(launch(), GPU, 2, 0.1, launches=1).explanation
    assert "3 launches" in diagnose(launch(), GPU, 2, 0.1, launches=3).explanation
    assert diagnose(launch(blocks=8), GPU, 8, 0.1).kind != "too few blocks"


@pytest.mark.parametrize(
    ("device", "call_us", "shown"), [("cpu", 12, False), ("cpu", 480, True), ("cuda", 12, True)]
)
def test_times_that_are_mostly_a_cpu_profilers_own_are_not_shown(device, call_us, shown):
    kernels = (Kernel("aten::ones", 1, 494.1, False),)
    verdict = Verdict(
        status=Status.PASS, message="", device=device, time_us=call_us, kernels=kernels
    )
    text = with_launches(verdict, [], GPU).summary()
    assert "aten::ones" in text and ("494.1 µs" in text) == shown


@pytest.mark.parametrize(
    ("changes", "warps"),
    [({}, 64), ({"registers": 252}, 8), ({"shared_bytes": 100 << 10}, 16), ({"blocks": 132}, 8)],
)
def test_the_occupancy_that_a_launch_allows(changes, warps):
    assert GPU.occupancy(launch(**changes)) == warps / 64


def test_without_counters_only_a_lone_kernel_is_given_the_calls_bytes():
    def rates(*times):
        kernels = tuple(Kernel(f"k{i}(int *)", 1, us, True) for i, us in enumerate(times))
        sizes = {"input_bytes": 10**8, "output_bytes": 10**8, "time_us": sum(times)}
        verdict = Verdict(status=Status.PASS, message="", kernels=kernels, **sizes)
        launches = [launch(name=f"k{i}(int*)") for i in range(len(times))]
        return [kernel.bandwidth_gbps for kernel in with_launches(verdict, launches, GPU).kernels]

    assert rates(100, 1) == [2000, None]
    assert rates(100, 100) == [None, None]


def test_reading_ncus_log():
    log = (
        "==PROF== Connected to process 7\n"
        '"ID","Kernel Name","dram__bytes_read.sum","dram__bytes_write.sum",'
        '"gpu__time_duration.sum"\n'
        '"","","byte","byte","ns"\n'
        '"0","_Z6affinePKfPfii","134,217,728","n/a","98,304"\n'
    )
    [seen] = ncu.parse(log)
    assert seen.name == "affine(float const*, float*, int, int)"
    assert (seen.time_us, seen.counters.dram_bytes) == (98.304, 2**27)
    refused = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission"
    assert ncu.parse(refused) == []
    assert "administrators" in ncu.complaint(refused)
