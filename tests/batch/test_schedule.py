from warpsmith.executors.schedule import MOST_LOSSES, Built, Lost
from warpsmith.judge import Status, Verdict


def fill(work, problems, samples):
    for number in range(problems):
        work.problem(number)
        for sample in range(samples):
            work.solution(number, sample)


def test_every_gpu_judges_and_each_problem_stays_with_one(work, scripted):
    fill(work, 6, 5)
    scripted.use_devices("GPU", "GPU", "GPU")
    work.run()
    homes = {(problem, gpu) for problem, _, gpu in scripted.judged}
    assert (len(scripted.judged), len(homes), len({gpu for _, gpu in homes})) == (30, 6, 3)


def test_a_lone_problem_uses_every_gpu(work, scripted):
    fill(work, 1, 8)
    scripted.use_devices("GPU", "GPU")
    work.run()
    assert {line["device"] for line in work.lines()} == {"cuda:0", "cuda:1"}


def test_the_problems_of_a_lost_gpu_move(work, scripted, monkeypatch):
    fill(work, 4, 3)
    scripted.use_devices("GPU", "GPU")
    judge, (survivor, doomed) = scripted.judge, scripted.current

    def flaky(task, seat):
        if seat is not doomed:
            return judge(task, seat)
        scripted.current = [survivor]
        return scripted.settled(Lost("the node died"))

    monkeypatch.setattr(scripted, "judge", flaky)
    assert work.run().scores.counts == {"pass": 12}
    assert len(work.lines()) == 12 and scripted.current == [survivor]


def test_a_job_that_kills_its_judge_is_given_up(work, scripted, monkeypatch):
    fill(work, 1, 1)
    tries = []
    monkeypatch.setattr(scripted, "judge", lambda *_: tries.append(1) or scripted.settled(Lost()))
    assert work.run().scores.counts == {"unavailable": 1}
    assert len(tries) == MOST_LOSSES


def test_only_a_build_that_the_solution_broke_ends_its_job(work, scripted, monkeypatch):
    fill(work, 1, 4)
    failures = [Status.COMPILE_ERROR, Status.UNAVAILABLE, Status.PASS]
    builds = [
        RecursionError("deep"),
        Lost(),
        *(Built(Verdict(status=s, message="")) for s in failures),
    ]
    monkeypatch.setattr(scripted, "build", lambda _: scripted.settled(builds.pop(0)))
    work.run()
    assert [line[2] for line in work.statuses()] == ["unavailable", "pass", "compile_error", "pass"]
    assert len(scripted.judged) == 2
