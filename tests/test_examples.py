import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def table_of(request, monkeypatch, capsys):
    """Runs an example, and gives the numbers that it prints after each row's label."""

    def run(script):
        monkeypatch.setattr(sys, "argv", [script, "--device", request.param])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        _, *rows = capsys.readouterr().out.splitlines()
        return [[float(cell) for cell in row.split()[1:]] for row in rows]

    return run


def test_fused_model_learns_as_the_plain_one_does(table_of):
    fused, plain = zip(*table_of("train_scene_graph.py"), strict=True)
    assert fused[:2] == pytest.approx(plain[:2], rel=1e-4)
    assert fused == pytest.approx(plain, rel=1e-2)  # Near ties turn, and the runs drift apart.
    assert fused[-1] < fused[0] / 2


def test_estimated_evidence_is_the_known_one(table_of):
    rows = table_of("estimate_evidence.py")
    assert len(rows) == 2
    for estimate, exact, standard_error, _ in rows:
        assert abs(estimate - exact) < 4 * standard_error < 0.05


def test_the_policy_gradient_steps_agree(table_of):
    (plain, *_), *ours = table_of("policy_gradient.py")
    assert len(ours) == 2
    for loss, gradient_error, milliseconds, _ in ours:
        assert loss == pytest.approx(plain, rel=1e-3)
        assert gradient_error < 0.02
        assert milliseconds > 0


def test_the_point_cloud_classifier_learns_as_pygs_does(table_of):
    pytest.importorskip("torch_geometric")
    ours, theirs = zip(*table_of("train_point_clouds.py"), strict=True)
    assert ours[:2] == pytest.approx(theirs[:2], rel=1e-3)
    assert ours == pytest.approx(theirs, rel=5e-2)  # Near ties turn, and the runs drift apart.
    assert ours[-1] < ours[0] / 2
