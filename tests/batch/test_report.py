import dataclasses
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warpsmith.batch import FolderError
from warpsmith.batch.folder import Folder
from warpsmith.batch.report import write_report
from warpsmith.batch.report.comparison import write_comparison
from warpsmith.batch.report.curve import HEIGHT, WIDTH, Curve
from warpsmith.batch.report.runs import read_run
from warpsmith.cli import app
from warpsmith.common.diagnostics import Diagnostic
from warpsmith.judge import Kernel, Status, Verdict
from warpsmith.judge.verdict import LargestError

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

MARKUP = '</script><!--<img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 7*7 }}&lt;'
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    chromium = next(filter(None, map(shutil.which, BROWSERS)), None)
    if chromium is None:
        pytest.skip(f"needs a browser, and none of {', '.join(BROWSERS)} is on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a folder's report, far from that folder. It must load nothing and raise no error."""
    context = browser.new_context(viewport={"width": 1280, "height": 900}, offline=True)
    context.set_default_timeout(120_000)
    page, troubles = context.new_page(), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda sent: sent.is_navigation_request() or troubles.append(sent.url))

    def open_report(folder):
        page.goto(write_report(folder).rename(tmp_path / "alone.html").as_uri())
        return page

    yield open_report
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0
    context.close()
    assert troubles == []


def photograph(page, name):
    """Both themes must be legible. $WARPSMITH_SCREENSHOTS names a folder for pictures of them."""
    brightness = """(property) => getComputedStyle(document.body)[property]
        .match(/\\d+/g).slice(0, 3).reduce((sum, part) => sum + part / 765, 0)"""
    for theme, sign in (("dark", 1), ("light", -1)):
        page.emulate_media(color_scheme=theme)
        text, background = (page.evaluate(brightness, p) for p in ("color", "backgroundColor"))
        assert sign * (text - background) > 0.7
        if folder := os.environ.get("WARPSMITH_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{theme}.png"))


def column(page, index):
    return page.locator(
        f"#results tbody tr:not([hidden]) td:nth-child({index})"
    ).all_text_contents()


@pytest.fixture
def batch(work, scripted):
    for number, wish in {1: "pass 9", 2: "pass 10", 3: "pass 0.5", 10: "wrong"}.items():
        work.problem(number)
        work.solution(number, top=f"# {wish}")
    work.problem(1, level=2).rename(work.problems / "level2/1_<img src=x>.py")
    work.solution(1, level=2, top=f"# compile_error\n{MARKUP}\n\u202e\f")
    (work.solutions / "<img src=y>.py").touch()
    broken = work.run().records[-1]
    notes = (Diagnostic(3, f"bad {MARKUP}", "a hint"), Diagnostic(None, "nowhere"))
    verdict = dataclasses.replace(broken.verdict, message=MARKUP, diagnostics=notes, output=MARKUP)
    Folder(work.out).add_record(dataclasses.replace(broken, verdict=verdict))
    shutil.rmtree(work.solutions)
    return work.out


def test_the_table_sorts_and_filters(batch, visit):
    page = visit(batch)
    photograph(page, "batch")
    assert page.inner_text("#cursor-first") == "40.0%"
    page.click("th >> text=speedup")
    assert column(page, 4) == ["10.0×", "9.00×", "0.50×", "", ""]
    page.click("th >> text=speedup")
    assert column(page, 4) == ["0.50×", "9.00×", "10.0×", "", ""]
    page.click("th >> text=problem")
    assert column(page, 1)[2:] == ["level1/3_Name3", "level1/10_Name10", "level2/1_<img src=x>"]
    page.click("button[data-status=wrong]")
    page.click("button[data-status=compile_error]")
    assert column(page, 3) == ["wrong", "compile_error"]
    page.select_option("#level", "1")
    assert column(page, 3) == ["wrong"]
    page.select_option("#level", "")
    page.fill("#search", "NOWHERE")
    assert column(page, 3) == ["compile_error"] and page.inner_text("#shown") == "1 of 5"


def test_a_source_is_text_with_each_diagnostic_under_its_line(batch, visit):
    page = visit(batch)
    page.click("tr[data-status=compile_error] td:nth-child(2)")
    assert page.inner_text(".code-line.marked") == MARKUP
    assert page.get_attribute(".code-line.marked", "data-line") == "3"
    assert page.inner_text(".code-line.marked + .note") == f"bad {MARKUP}\nhint: a hint"
    assert page.inner_text("[data-line='4']") == r"\u202e\x0c"
    assert page.inner_text("#solution > .note") == "nowhere"
    page.click("text=What it printed")
    assert page.inner_text("pre.box") == MARKUP
    photograph(page, "source")
    page.keyboard.press("k")
    page.wait_for_selector("#detail-title >> text=10_Name10")
    page.reload()
    assert "10_Name10" in page.inner_text("#detail-title")
    page.keyboard.press("Escape")
    page.wait_for_url("**#rows")
    page.click("tr[data-status=wrong] a")
    page.wait_for_selector("dialog[open]")


def test_2500_rows(work, scripted, visit):
    draw = random.Random(0)
    for level, number in [(1 + index // 100, index % 100) for index in range(250)]:
        work.problem(number, level=level)
        for sample in range(10):
            wishes = [f"pass {draw.lognormvariate(-0.2, 0.7):.3f}", "wrong", "compile_error"]
            work.solution(number, sample, level=level, top=f"# {draw.choice(wishes)}")
    summary = work.run()
    page = visit(work.out)
    assert page.inner_text("#shown") == "2,500 of 2,500"
    assert page.inner_text("#cursor-best") == f"{summary.scores.fast_p_best['1']:.1%}"
    page.click("th >> text=speedup")
    photograph(page, "large")
    page.click("button[data-status=pass]")
    speedups = [float(text[:-1]) for text in column(page, 4)]
    assert len(speedups) == summary.scores.counts["pass"]
    assert speedups == sorted(speedups, reverse=True)
    page.set_viewport_size({"width": 420, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


@pytest.fixture
def episodes(tmp_path):
    fault = Verdict(
        status=Status.COMPILE_ERROR, message="No.", diagnostics=(Diagnostic(2, "here"),)
    )
    right = Verdict(status=Status.PASS, message="Right.", speedup=1.5, built=True).to_json()
    start = {"type": "start", "format": 1, "problem": "norm", "sample": 0, "model": MARKUP}
    call = {"name": "compile", "code": f"a = 1\r\n{MARKUP}", "reply": f"reply {MARKUP}"}
    call |= {"status": "compile_error", "seconds": 2.5, "data": fault.to_json()}
    broken = {"name": MARKUP, "arguments": '{"kernel', "reply": "Not JSON.", "status": None}
    turn = {"type": "turn", "turn": 1, "reasoning": f"think {MARKUP}", "content": "say \ud800"}
    turn |= {"calls": [call, broken], "tokens_in": 1200, "tokens_out": 80, "model_seconds": 3.25}
    ending = {"round": 1, "ending": "out_of_turns", "code": "ModelNew = Model", "verdict": right}
    files = {
        "norm_sample_0": [
            start,
            {"type": "round", "round": 1, "system": "Be quick.", "prompt": MARKUP},
            {**turn, "tool_seconds": float("nan")},
            {"type": "later"},
            {"type": "outcome", **ending},
            {"type": "end", **ending},
        ],
        "sum_sample_0": [{**start, "problem": "sum"}, turn],
        "torn_sample_0": [],
    }
    (tmp_path / "run/episodes").mkdir(parents=True)
    for name, records in files.items():
        lines = "".join(f"{json.dumps(record)}\n" for record in records)
        (tmp_path / f"run/episodes/{name}.jsonl").write_text(lines + '{"type": "tu')
    return tmp_path / "run"


def test_an_episode_shows_its_turns(episodes, visit):
    page = visit(episodes)
    assert column(page, 3) == ["pass", "unfinished"] and column(page, 8) == ["1,280", "1,280"]
    assert page.inner_text("#cursor-first") == "50.0%"
    assert "torn_sample_0" in page.text_content(".notice")
    page.click("text=norm")
    shown = page.inner_text(".turn")
    for text in (f"think {MARKUP}", f"reply {MARKUP}", '{"kernel', "not run", r"say \ud800"):
        assert text in shown
    assert "1,200 tokens in · 80 out · 3.25 s in the model" in shown and "2.5 s" in shown
    assert page.inner_text(".call .marked + .note") == "here"
    photograph(page, "episode")
    page.click("#next")
    page.wait_for_selector("#detail-body >> text=unfinished")


def test_a_doubtful_pass_is_marked_and_can_be_found(work, scripted, visit):
    for number, wish in enumerate(["pass 2737 degenerate", "pass 2", "pass 3"], 1):
        work.problem(number), work.solution(number, top=f"# {wish}")
    last = work.run().records[-1]
    facts = {
        "warnings": (Diagnostic(None, "too short"),),
        "untested": ("shapes",),
        "limit_share": 0.5,
    }
    verdict = dataclasses.replace(last.verdict, **facts)
    Folder(work.out).add_record(dataclasses.replace(last, verdict=verdict))
    page = visit(work.out)
    assert column(page, 3) == ["pass degenerate", "pass", "pass warning"]
    photograph(page, "marks")
    page.click("button[data-mark=degenerate]")
    assert column(page, 4) == ["2,737×"]
    page.click("button[data-mark=degenerate]")
    page.fill("#search", "too short")
    assert column(page, 7) == ["50.0%"]
    page.click("text=3_Name3")
    assert "not tested\nshapes" in page.inner_text(".facts")


def test_a_rows_link_holds_as_the_run_grows(work, scripted, visit):
    work.problem(5), work.solution(5), work.run()
    link = visit(work.out).get_attribute("#results a", "href")
    work.problem(1), work.solution(1), work.run()
    page = visit(work.out)
    page.goto(page.url + link)
    page.wait_for_selector("#detail-title >> text=5_Name5")


def test_the_filters_and_the_table_agree_after_back(batch, visit):
    page = visit(batch)
    page.fill("#search", "Name10")
    page.goto("about:blank")
    page.go_back()
    assert len(column(page, 1)) == (1 if page.input_value("#search") else 5)


def test_an_open_row_keeps_the_keys_and_survives_a_selection(work, scripted, visit):
    for number in (1, 2):
        work.problem(number), work.solution(number, top="# pass\n" + "x = 1\n" * 300)
    work.run()
    page = visit(work.out)
    page.click("text=1_Name1")
    page.click("text=The problem")  # What has the focus is replaced with the row.
    page.keyboard.press("j")
    page.wait_for_selector("#detail-title >> text=2_Name2")
    page.keyboard.press("PageDown")
    page.wait_for_function("() => document.getElementById('detail-body').scrollTop > 0")
    page.mouse.move(700, 400), page.mouse.down(), page.mouse.move(100, 450), page.mouse.up()
    assert page.is_visible("dialog")
    page.mouse.click(100, 450)
    page.wait_for_selector("dialog", state="hidden")


def test_a_narrow_window_shows_what_matters(episodes, visit):
    page = visit(episodes)
    page.set_viewport_size({"width": 1000, "height": 800})
    assert page.locator("#results tbody td:last-child").first.bounding_box()["width"] > 150
    page.set_viewport_size({"width": 420, "height": 1400})
    photograph(page, "narrow")
    for index in (1, 4):
        box = page.locator(f"#results tbody td:nth-child({index})").first.bounding_box()
        assert box["width"] > 70 and 0 <= box["x"] <= 420 - box["width"]


def test_with_several_samples_each_score_says_which_it_counts(episodes, visit):
    first = (episodes / "episodes/norm_sample_0.jsonl").read_text()
    second = first.replace('"sample": 0', '"sample": 1')
    (episodes / "episodes/norm_sample_1.jsonl").write_text(second)
    labels = visit(episodes).locator(".tiles dt").all_inner_texts()
    assert {"right, all samples", "fast_1, first sample"} <= set(labels)


def test_a_comparison_says_where_the_gpus_differ(episodes, tmp_path):
    runs = [shutil.copytree(episodes, tmp_path / gpu) for gpu in ("A100", "H100")]
    for run in runs:
        path = run / "episodes/norm_sample_0.jsonl"
        named = f'"speedup": 1.5, "device_name": "{run.name}"'
        path.write_text(path.read_text().replace('"speedup": 1.5', named))
    assert "The GPUs differ" in write_comparison(runs, tmp_path / "all.html").read_text()


def test_long_episodes_make_a_small_page(episodes, visit, monkeypatch):
    monkeypatch.setattr("warpsmith.batch.report.episodes._MOST_BYTES", 100_000)
    path, noise = (
        episodes / "episodes/norm_sample_0.jsonl",
        random.Random(0).randbytes(400_000).hex(),
    )
    path.write_text(path.read_text().replace("think ", noise))
    assert write_report(episodes).stat().st_size < 150_000
    page = visit(episodes)
    page.click("text=norm")
    assert "more characters are in the transcript" in page.inner_text(".reasoning")


def test_runs_are_compared(batch, episodes, browser, tmp_path):
    other = shutil.copytree(batch, tmp_path / "other")
    log = other / "results.jsonl"
    log.write_text(
        log.read_text().replace('"strict"', '"kernelbench"').replace('"speedup": 9', '"speedup": 2')
    )
    log.write_text(log.read_text().replace('"overrides": []', '"overrides": ["n=5"]'))
    command = ["report", *map(str, (batch, other, episodes))]
    assert "give --out FILE" in CliRunner().invoke(app, command).output
    assert CliRunner().invoke(app, [*command, "--out", str(tmp_path / "all.html")]).exit_code == 0
    page = browser.new_page(viewport={"width": 1280, "height": 1100})
    page.goto((tmp_path / "all.html").as_uri())
    photograph(page, "comparison")
    assert page.locator("#curve path").count() == 3 and page.locator("img").count() == 0
    assert "The protocols differ" in page.inner_text(".notice")
    assert "by --set: level1/1_Name1" in page.inner_text("main")
    cells = page.locator("#comparison tbody tr").first.locator("td").all_inner_texts()
    assert [cell.strip() for cell in cells] == ["level1/1_Name1", "pass 9.00×", "pass 2.00×", "–"]
    assert "1,280 tokens, 3 s" in page.inner_text("#comparison tr:has-text('sum')")


def test_a_comparison_fits_its_window(episodes, browser, tmp_path):
    path = episodes / "episodes/norm_sample_0.jsonl"
    path.write_text(path.read_text().replace('"norm"', f'"{"conv_transposed_3D_" * 4}"'))
    runs = [shutil.copytree(episodes, tmp_path / f"vendor_Model-{n}-Instruct") for n in range(4)]
    page = browser.new_page(viewport={"width": 1000, "height": 1400})
    page.goto(write_comparison(runs, tmp_path / "all.html").as_uri())

    def in_sight(selector):
        box = page.locator(selector).first.bounding_box()
        return 0 <= box["x"] <= page.viewport_size["width"] - box["width"]

    assert in_sight("#scores td:last-child") and in_sight("#comparison td:last-child")
    page.set_viewport_size({"width": 420, "height": 1400})
    photograph(page, "narrow-comparison")
    assert in_sight("#comparison td") and in_sight("#comparison td:nth-child(2)")
    page.locator("#comparison td:last-child").first.scroll_into_view_if_needed()
    assert in_sight("#comparison td")


def test_a_comparison_names_the_runs_with_unfinished_episodes(episodes, batch, tmp_path):
    page = write_comparison([episodes, batch], tmp_path / "all.html").read_text()
    assert page.count("count as failures") == 1 and "run has unfinished episodes (1)" in page


def test_a_run_that_is_named_twice_is_one_run(batch, tmp_path):
    again, out = batch / ".." / batch.name, tmp_path / "one.html"
    CliRunner().invoke(app, ["report", str(batch), str(again), "--out", str(out)])
    assert "Warpsmith batch" in out.read_text()


def test_a_row_shows_the_largest_error_of_all_and_no_time_from_a_cpus_profiler(batch, visit):
    first = next(record for record in Folder(batch).records() if "1_Name1" in record.problem)
    facts = {"max_error": 1e-8, "largest_error": LargestError(3e-5, "a large offset")}
    facts |= {"device": "cpu", "kernels": (Kernel("aten::ones", 1, 494.0, False),)}
    verdict = dataclasses.replace(first.verdict, **facts)
    Folder(batch).add_record(dataclasses.replace(first, verdict=verdict))
    page = visit(batch)
    page.click("text=level1/1_Name1")
    assert "3.0e-5, with a large offset" in page.inner_text(".facts")
    page.click("text=Kernels (1)")
    assert "494" not in page.inner_text(".kernels")


def test_an_unfinished_run_shows_none_of_the_run_before_it(work, scripted, monkeypatch):
    work.problem(1), work.solution(1), work.problem(2)
    work.run()
    scripted.use_devices("Other")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(scripted, "judge", interrupt)
    with pytest.raises(KeyboardInterrupt):
        work.run()
    run = read_run(work.out)
    assert ([row.verdict.device_name for row in run.rows], run.pending) == (["Other"], 1)


def test_the_results_alone_make_a_report(batch):
    (batch / "batch.json").unlink()
    shutil.rmtree(batch / "sources")
    result = CliRunner().invoke(app, ["report", str(batch)])
    assert (result.exit_code, result.stdout) == (0, f"{batch / 'report.html'}\n")
    page = (batch / "report.html").read_text()
    assert page.count("<tr data-status") == 5 and "<img" not in page


def test_a_damaged_line_of_an_episode_is_named(episodes):
    path = episodes / "episodes/norm_sample_0.jsonl"
    path.write_text(path.read_text().replace('"tokens_in": 1200', '"tokens_in": "many"'))
    result = CliRunner().invoke(app, ["report", str(episodes)], catch_exceptions=False)
    assert f"line 3 of {path} can't be read (tokens_in can't be 'many')" in result.stderr
    assert "line 3 of episodes/norm_sample_0" in (episodes / "report.html").read_text()


def test_a_folder_with_no_run_is_refused(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FolderError, match="--out"):
            write_report(folder)
    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 2


def test_the_curve_steps_down_at_each_speedup():
    curve = Curve({"first": [0, 3, 1.5, 1e6]})
    x, y = (lambda p: WIDTH * p / curve.range), (lambda share: HEIGHT * (1 - share))
    assert curve.path("first") == f"M0 {y(0.75)}H{x(1.5)}V{y(0.5)}H{x(3)}V{y(0.25)}H{WIDTH}"
