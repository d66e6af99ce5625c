"""The tests of softmax and the losses, with the kernels emulated."""

import inspect

import pytest
import torch
from ops import test_softmax as softmax
from ops import test_token_log_probs as losses
from ops.cases import randn

from warpsmith.ops.softmax.plan import plan_forward
from warpsmith.ops.token_log_probs import checks
from warpsmith.runtime import gpu
from warpsmith.runtime.plan import View

pytestmark = pytest.mark.slow

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    ("name", "shape", "dim", "dtype", "result", "kernel"),
    [
        ("softmax", (3001, 3), 1, F32, None, "per_thread"),
        ("log_softmax", (5, 133), 1, F16, None, "resident"),
        ("softmax", (2, 50257), 1, BF16, None, "resident"),  # In a cluster.
        ("softmax", (9, 5001), 1, BF16, F32, "resident"),
        ("log_softmax", (40, 264), 0, BF16, F32, "resident"),
        ("softmax", (301, 61, 7), 1, F32, None, "staged"),
        ("softmax", (2, 40009, 3), 1, BF16, None, "cooperative"),
        ("log_softmax", (1, 1001, 2101), 1, F32, None, "cooperative"),
        ("softmax", (2, 800001), 1, F32, None, "apply"),
    ],
)
def test_softmax(name, shape, dim, dtype, result, kernel, emulated):
    # So far below zero that a single zero taken for padding would outweigh its line.
    softmax.check_softmax(name, (3 * torch.randn(shape) - 20).to(dtype), dim, result)
    assert kernel in emulated


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_sliced_odd_rows_is_read_once_in_vectors(name, dtype, emulated):
    logits = (3 * torch.randn(9, 3, 40009) - 20).to(dtype)[:, :-1]
    softmax.check_softmax(name, logits, -1, None)
    views = (View(x.shape, x.stride(), dtype, x.device) for x in (logits, logits.contiguous()))
    (launch,) = plan_forward(gpu.describe_gpu(0), *views, -1, False).launches
    assert "kRowShifted" in launch.kernel.name


@pytest.mark.parametrize(
    ("shape", "dtype", "view", "kernels"),
    [
        ((3001, 3), F32, lambda x: x, {"per_thread"}),
        ((1101, 61), F16, lambda x: x, {"staged"}),
        ((40, 264), F32, lambda x: x.T, {"reduce", "apply"}),
        ((9, 20001), BF16, lambda x: x, {"reduce", "apply"}),
        ((1, 140001), BF16, lambda x: x, {"merge", "apply"}),
        ((3, 4, 4099), BF16, lambda x: x[:, :-1], {"reduce", "apply"}),
        ((3, 4, 2051), F32, lambda x: x[:, 1:], {"reduce", "apply"}),
    ],
)
def test_losses(shape, dtype, view, kernels, emulated):
    logits = view(randn(shape, dtype, "cpu", 3) - 9)
    labels = losses.labels_for(logits.shape[:-1], logits.shape[-1], "cpu")
    losses.check_tokens(logits, labels)
    assert kernels <= emulated
    options = {"weight": torch.rand(logits.shape[-1]), "label_smoothing": 0.1, "z_loss": 0.01}
    losses.check_loss(logits.movedim(-1, 1), labels, softcap=9.0, reduction="none", **options)


def cases_of(test):
    """Each set of arguments that the marks give a test, but for its device."""
    found = [{}]
    for mark in test.pytestmark:
        if mark.name == "parametrize" and mark.args[0] != "device":
            names = mark.args[0].split(", ")
            rows = mark.args[1] if len(names) > 1 else zip(mark.args[1])
            drawn = [dict(zip(names, row, strict=True)) for row in rows]
            found = [case | more for case in found for more in drawn]
    return found


@pytest.mark.parametrize(
    "test",
    [
        softmax.test_a_shift_changes_nothing,
        softmax.test_infinities_and_nan_are_as_in_pytorch,
        softmax.test_only_the_result_is_kept_for_the_backward_pass,
        losses.test_options,
        losses.test_each_output_alone_carries_its_gradient,
        losses.test_cross_entropy_options,
        losses.test_the_gradient_of_a_mapped_mean,
        losses.test_a_confident_token_keeps_its_digits,
        losses.test_a_masked_vocabulary,
        losses.test_a_shift_changes_nothing,
        losses.test_infinities_and_nan_are_as_in_pytorch,
        losses.test_an_ignored_token_gives_zeros_whatever_it_holds,
        losses.test_a_label_out_of_range_gives_nan_on_a_gpu,
        losses.test_linear,
        losses.test_linear_with_whole_chunks_masked,
    ],
    ids=lambda test: f"{inspect.getmodule(test).__name__}.{test.__name__}",
)
def test_as_on_a_gpu(test, emulated, monkeypatch):
    monkeypatch.setattr(checks, "can_read_values", lambda _: False)
    monkeypatch.setattr(losses.linear, "CHUNK_BYTES", {"cpu": 1, "cuda": 1})
    for case in cases_of(test):
        test("cpu", **case)
    assert emulated
