"""token_log_probs, cross_entropy and linear_token_log_probs against float64."""

import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import warpsmith as ws
from warpsmith.ops.token_log_probs import linear, slices
from warpsmith.ops.token_log_probs.definition import Options

from . import cases, references
from .cases import each, each_with_a_dtype, on, randn
from .checks import MIB, assert_accurate, check, forward_backward

F32, BF16 = torch.float32, torch.bfloat16
everywhere = on("cpu", "cuda")
each_loss = each(
    "loss", [ws.token_log_probs, partial(ws.cross_entropy, reduction="none", label_smoothing=0.1)]
)


def labels_for(shape, classes, device, ignore_index=-100):
    """Some at either end of their row, where a kernel peels elements off, and some ignored."""
    labels = torch.randint(classes, shape, device=device)
    labels.view(-1)[1::5], labels.view(-1)[2::5], labels.view(-1)[3::5] = (
        0,
        classes - 1,
        ignore_index,
    )
    return labels


def check_tokens(logits, labels, backward=True, **options):
    __tracebackhide__ = True
    ours, reference = (partial(f.token_log_probs, **options) for f in (ws, references))
    inputs = {"logits": logits, "labels": labels}
    check(ours, reference, inputs, dtype=F32, logarithms=(0, 1, 2), backward=backward)


def check_loss(logits, target, **options):
    __tracebackhide__ = True
    ours, reference = (partial(f.cross_entropy, **options) for f in (ws, references))
    check(ours, reference, {"input": logits, "target": target}, dtype=F32, logarithms=[0])


SHAPES = [(7, 1), (70001, 3), (9001, 61), (3, 11, 1000), (9, 32000), (5, 50257), (3, 262144), (50,)]


@everywhere
@each_with_a_dtype("shape", SHAPES)
def test_shapes(device, shape, dtype):
    logits, labels = randn(shape, dtype, device, 3) - 9, labels_for(shape[:-1], shape[-1], device)
    check_tokens(logits, labels)
    check_loss(logits.movedim(-1, 1) if logits.ndim > 1 else logits, labels)


@everywhere
@each("options", [{"temperature": 0.7}, {"softcap": 5, "temperature": 2}, {"ignore_index": 3}])
def test_options(device, options):
    labels = labels_for((33,), 1001, device, options.get("ignore_index", -100))
    check_tokens(randn((33, 1001), F32, device, 4), labels.int(), **options)


@everywhere
@each_with_a_dtype(
    "layout",
    [
        cases.transposed,
        cases.sliced,
        cases.stepped,
        cases.expanded,
        lambda x: torch.cat((x, x[:, :1] * math.nan), 1)[:, :-1],
        lambda x: torch.cat((x[:, :1] * math.nan, x), 1)[:, 1:],
    ],
)
def test_layouts(device, layout, dtype):
    labels = labels_for((3, 6), 4099, device)[:, 1:]
    check_tokens(layout(randn((3, 5, 4099), dtype, device, 3)), labels)


@everywhere
@each("used", [0, 1, 2])
def test_each_output_alone_carries_its_gradient(device, used):
    labels = labels_for((33,), 1000, device)

    def of(module):
        return lambda logits: module.token_log_probs(logits, labels)[used]

    check(of(ws), of(references), {"logits": randn((33, 1000), F32, device, 3)})


@everywhere
@each("reduction", ["mean", "sum", "none"])
@each("weighted", [False, True])
@each(
    "options",
    [{}, {"label_smoothing": 0.2}, {"z_loss": 0.1, "ignore_index": 3}],
)
def test_cross_entropy_options(device, options, weighted, reduction):
    weight = torch.rand(2002, device=device)[::2] if weighted else None
    labels = labels_for((33,), 1001, device, options.get("ignore_index", -100))
    logits = randn((33, 1001), F32, device, 3)
    check_loss(logits, labels, weight=weight, reduction=reduction, **options)


@everywhere
@each_with_a_dtype("shape", [(2, 21, 16, 24), (3, 150, 37), (2, 70001)])
def test_cross_entropy_with_every_option_along_dimension_1(device, shape, dtype):
    labels = labels_for((shape[0], *shape[2:]), shape[1], device)
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 7.0, "reduction": "none"}
    weight = torch.rand(shape[1], device=device)
    check_loss(randn(shape, dtype, device, 4), labels, weight=weight, **options)


@everywhere
@each("reduction", ["mean", "sum", "none"])
def test_class_probabilities_as_targets(device, reduction):
    logits, target = randn((5, 11, 3), BF16, device), torch.rand(5, 11, 3, device=device)
    options = {"weight": torch.rand(11, device=device), "label_smoothing": 0.1, "z_loss": 0.1}
    check_loss(logits, target.softmax(1), reduction=reduction, **options)


@everywhere
def test_the_module_takes_pytorchs_checkpoint(device):
    options = {"ignore_index": 3, "reduction": "sum", "label_smoothing": 0.2}
    plain = torch.nn.CrossEntropyLoss(torch.rand(1001), **options).to(device)
    ours = ws.nn.CrossEntropyLoss(torch.ones(1001), **options).to(device)
    ours.load_state_dict(plain.state_dict())
    logits, labels = randn((33, 1001), F32, device), labels_for((33,), 1001, device, 3)
    torch.testing.assert_close(ours(logits, labels), plain(logits, labels))


@everywhere
def test_the_gradient_of_a_mapped_mean(device):
    logits, labels = randn((3, 4, 5), F32, device), torch.randint(5, (3, 4), device=device)

    def gradient(loss):
        return torch.func.grad(lambda x: torch.vmap(loss)(x, labels).square().sum())(logits)

    torch.testing.assert_close(gradient(ws.cross_entropy), gradient(F.cross_entropy))


@everywhere
def test_a_confident_token_keeps_its_digits(device):
    pair = torch.tensor([[20.0, 17.0]], dtype=BF16, device=device)
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    assert ws.token_log_probs(pair, zero).log_prob.item() == pytest.approx(-0.0485874, rel=1e-5)
    logits = randn((9, 32000), BF16, device)
    logits[:, 0] = 16
    exact = forward_backward(lambda x: F.cross_entropy(x, zero.expand(9)), {"x": logits.double()})
    for loss in (ws.cross_entropy, lambda *given: -ws.token_log_probs(*given).log_prob.mean()):
        _, gradient = forward_backward(loss, {"x": logits, "labels": zero.repeat(9)})
        assert (gradient - exact[1]).norm() <= 2**-8 * exact[1].norm()


@everywhere
def test_a_masked_vocabulary(device):
    logits, labels = randn((33, 1000), F32, device, 3), labels_for((33,), 1000, device)
    logits[:, 1:900] = -math.inf
    logits[4, 900:], labels[4], labels[0] = -math.inf, 0, 5
    check_tokens(logits, labels)
    log_prob, entropy, _ = ws.token_log_probs(logits.requires_grad_(), labels)
    assert log_prob[0] == -math.inf
    assert entropy.isfinite().all()
    assert not torch.autograd.grad(entropy.sum(), logits)[0][:, 1:900].any()


@everywhere
@each("offset", [-1e9, 1e4, torch.finfo(F32).min])
@each(
    "loss",
    [
        lambda *given: ws.token_log_probs(*given, temperature=0.7)[:2],
        partial(ws.cross_entropy, reduction="none", label_smoothing=0.1),
    ],
)
def test_a_shift_changes_nothing(device, loss, offset):
    logits, labels = randn((33, 1001), F32, device) + offset, labels_for((33,), 1001, device)
    shifted, at_zero = (
        forward_backward(loss, {"logits": x, "labels": labels.int()})
        for x in (logits, (logits - logits[:, :1]).double())
    )
    for got, expected in zip(shifted, at_zero, strict=True):
        assert_accurate(got, expected)


@everywhere
def test_infinities_and_nan_are_as_in_pytorch(device):
    logits = randn((33, 1000), F32, device)
    logits[0], logits[1, 7], logits[2, 7] = -math.inf, math.inf, math.nan
    labels = torch.zeros(33, dtype=torch.int64, device=device)
    check_tokens(logits, labels, backward=False)
    torch.testing.assert_close(
        ws.cross_entropy(logits, labels, reduction="none"),
        F.cross_entropy(logits, labels, reduction="none"),
        equal_nan=True,
    )


@everywhere
@each_loss
def test_an_ignored_token_gives_zeros_whatever_it_holds(device, loss):
    logits, labels = randn((33, 1000), F32, device), labels_for((33,), 1000, device)
    logits[3], logits[8], logits[13] = math.nan, math.inf, -math.inf
    for result in forward_backward(loss, {"logits": logits, "labels": labels}):
        assert result.isfinite().all()
        assert not result[3::5].any()
        assert result[4].all()


@everywhere
@each("tokens", [0, 33])
def test_the_mean_of_no_tokens_is_nan_with_zero_gradients(device, tokens):
    inputs = {"x": randn((tokens, 1000), F32, device), "y": torch.full((tokens,), -100).to(device)}
    loss, gradient = forward_backward(ws.cross_entropy, inputs)
    assert loss.isnan()
    assert not gradient.any()


@on("cuda")
@each_loss
@each("dtype", [F32, torch.float64])
def test_a_label_out_of_range_gives_nan_on_a_gpu(device, loss, dtype):
    labels = labels_for((33,), 1000, device)
    labels[:3] = torch.tensor([1000, -1, 2**40])
    inputs = {"logits": randn((33, 1000), dtype, device), "labels": labels}
    for result in forward_backward(loss, inputs):
        assert result[:3].isnan().all()
        assert result[3:].isfinite().all()


@each_loss
@each("label", [7, -1])
def test_a_label_out_of_range_raises_on_a_cpu(loss, label):
    with pytest.raises(IndexError, match=f"from 0 to 6, .* not {label}"):
        loss(torch.randn(3, 7), torch.tensor([0, label, -100]))


@on("cuda")
@pytest.mark.xdist_group("huge")
def test_over_two_billion_logits(device):
    logits = torch.randn(4, 151937, device=device, dtype=BF16).repeat(3600, 1).requires_grad_()
    labels = torch.randint(151937, (4,), device=device).repeat(3600)
    results = ws.token_log_probs(logits, labels)
    (gradient,) = torch.autograd.grad(sum(results).sum(), logits)
    inputs = {"logits": logits[:4].double(), "labels": labels[:4]}
    exact = forward_backward(references.token_log_probs, inputs, [labels.new_ones(4)] * 3)
    for got, expected in zip((*results, gradient), exact, strict=True):
        assert_accurate(got[-4:], expected)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(linear, "CHUNK_BYTES", dict.fromkeys(linear.CHUNK_BYTES, 1))


def layer(dtype, device, classes=1003):
    hidden, weight = randn((3, 11, 24), dtype, device), randn((classes, 24), dtype, device, 0.5)
    return {"hidden": hidden, "weight": weight, "labels": labels_for((3, 11), classes, device)}


@everywhere
@pytest.mark.usefixtures("small_chunks")
@each_with_a_dtype(
    "biased, options", [(True, {"temperature": 0.7}), (False, {"softcap": 5.0}), (True, {})]
)
def test_linear(device, biased, options, dtype):
    inputs = layer(dtype, device) | ({"bias": randn((1003,), dtype, device)} if biased else {})
    ours, reference = (partial(f.linear_token_log_probs, **options) for f in (ws, references))
    check(ours, reference, inputs, dtype=F32, logarithms=(0, 1, 2))


@everywhere
@pytest.mark.usefixtures("small_chunks")
def test_linear_with_whole_chunks_masked(device):
    inputs = layer(F32, device) | {"bias": torch.zeros(1003, device=device)}
    inputs["bias"][200:800] = -math.inf
    check(ws.linear_token_log_probs, references.linear_token_log_probs, inputs)


@everywhere
@pytest.mark.usefixtures("small_chunks")
def test_linear_with_an_infinite_logit(device):
    inputs = layer(F32, device) | {"bias": torch.zeros(1003, device=device)}
    inputs["bias"][500] = math.inf
    logits = torch.nn.functional.linear(inputs["hidden"], inputs["weight"], inputs["bias"])
    whole = ws.token_log_probs(logits, inputs["labels"])
    assert whole.logsumexp.isposinf().any()
    torch.testing.assert_close(ws.linear_token_log_probs(**inputs), whole, equal_nan=True)


@everywhere
def test_linear_under_autocast(device):
    inputs, autocast = layer(F32, device), torch.autocast(device, BF16)
    ours, eager = (
        forward_backward(autocast(f.linear_token_log_probs), inputs) for f in (ws, references)
    )
    for got, expected in zip(ours, eager, strict=True):
        assert got.dtype is F32
        assert_accurate(got, expected, tolerance=1e-2 if got.shape != (3, 11) else 1e-3)


@everywhere
def test_linear_with_no_tokens(device):
    inputs = {name: t if name == "weight" else t[:0] for name, t in layer(F32, device).items()}
    *results, _, of_weight = forward_backward(ws.linear_token_log_probs, inputs)
    assert [result.shape for result in results] == [(0, 11)] * 3
    assert not of_weight.any()


def test_linear_never_holds_the_whole_logits():
    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            sizes.append(getattr(result, "nbytes", 0))
            return result

    hidden, weight, labels = torch.randn(256, 8), torch.randn(40000, 8), torch.arange(256)
    with Watch():  # The passes themselves, since a mode does not see into an operator.
        results = linear._forward(hidden, weight, None, labels, -100, None, 1.0)
        grads, kept = results[:3], (results[1], *results[3:])
        linear._backward(*grads, *kept, hidden, weight, None, labels, -100, None, 1.0, [1, 1, 0])
    assert 4 * MIB < max(sizes) <= 9 * MIB


def test_slices_that_overlap_at_a_label_give_nan():
    logits, labels, options = torch.randn(2, 8), torch.tensor([1, 4]), Options(-100, None)
    parts = [
        slices.reduce_slice(logits[:, start:end], labels, options._replace(vocab_start=start))
        for start, end in ((0, 5), (4, 8))
    ]
    whole, refused = slices.merge(torch.stack(parts), labels, options)
    assert whole.log_prob.isnan().tolist() == refused.tolist() == [False, True]


@pytest.mark.slow
def test_an_exported_program_may_return_the_named_tuple():
    class Head(torch.nn.Module):
        forward = staticmethod(lambda logits, labels: ws.token_log_probs(logits, labels))

    inputs, file = (torch.randn(3, 7), torch.arange(3)), io.BytesIO()
    torch.export.save(torch.export.export(Head(), inputs), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(loaded(*inputs).entropy, ws.token_log_probs(*inputs).entropy)


LOGITS, LABELS = torch.zeros(3, 7), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: ws.token_log_probs(LOGITS, [0, 0, 0]), TypeError, "labels must be a tensor"),
        (lambda: ws.token_log_probs(LOGITS, LABELS.float()), TypeError, "labels must be torch.int"),
        (lambda: ws.token_log_probs(LOGITS, LABELS[:2]), ValueError, "labels must have shape"),
        (lambda: ws.token_log_probs(LOGITS, LABELS.to("meta")), ValueError, "labels must be on"),
        (lambda: ws.token_log_probs(LOGITS.long(), LABELS), TypeError, "logits must be"),
        (lambda: ws.token_log_probs(LOGITS[:, :0], LABELS), ValueError, "at least one class"),
        (lambda: ws.token_log_probs(LOGITS, LABELS, temperature=0), ValueError, "temperature"),
        (lambda: ws.token_log_probs(LOGITS, LABELS, softcap=math.nan), ValueError, "softcap"),
        (lambda: ws.token_log_probs(LOGITS, LABELS, ignore_index=None), TypeError, "ignore_index"),
        (lambda: ws.cross_entropy(LOGITS, LABELS, reduction="avg"), ValueError, "reduction"),
        (lambda: ws.cross_entropy(LOGITS, LABELS, label_smoothing=2), ValueError, "smoothing"),
        (lambda: ws.cross_entropy(LOGITS, LABELS, torch.ones(3)), ValueError, "weight must have"),
        (lambda: ws.cross_entropy(LOGITS, LABELS.float()), ValueError, "class probabilities"),
        (lambda: ws.cross_entropy(LOGITS[None], LABELS[None]), ValueError, "input.movedim"),
        (lambda: ws.nn.CrossEntropyLoss(z_loss=-1), ValueError, "z_loss"),
        (lambda: ws.linear_token_log_probs(LOGITS, LOGITS.T, LABELS), ValueError, "weight must"),
        (lambda: ws.linear_token_log_probs(LOGITS, LOGITS, LABELS + 3), IndexError, "labels must"),
        (lambda: ws.distributed.token_log_probs(LOGITS, LABELS, -1), ValueError, "vocab_start"),
    ],
)
def test_bad_arguments_are_named(call, error, named):
    with pytest.raises(error, match=named):
        call()


@everywhere
@each("dtype", [F32, BF16])
def test_a_mask_of_the_lowest_float_has_the_gradient_of_minus_infinity(device, dtype):
    def gradient(mask):
        x = torch.tensor([1, mask, 2], dtype=dtype, device=device, requires_grad=True)
        entropy = ws.token_log_probs(x, torch.tensor(0, device=device)).entropy
        return torch.autograd.grad(4 * entropy, x)

    torch.testing.assert_close(gradient(torch.finfo(dtype).min), gradient(-math.inf))


@everywhere
@each("fused", [False, True])
def test_the_results_may_be_masked_in_place_before_the_backward_pass(device, fused):
    hidden, weight = randn((64, 8), F32, device).requires_grad_(), randn((50257, 8), F32, device)
    labels, mask = labels_for((64,), 50257, device), torch.arange(64, device=device) % 2
    gradients = []
    for times in (torch.Tensor.mul_, torch.mul):
        if fused:
            results = ws.linear_token_log_probs(hidden, weight, labels)
        else:
            results = ws.token_log_probs(hidden @ weight.T, labels)
        gradients += torch.autograd.grad(sum(times(r, mask).sum() for r in results), hidden)
    torch.testing.assert_close(*gradients)
