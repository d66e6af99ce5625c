import pytest
import torch

from warpsmith.measure.device import DeviceError, DeviceUnavailableError, choose_device


def with_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


@pytest.mark.parametrize(
    ("gpus", "name", "chosen"),
    [(0, None, "cpu"), (2, None, "cuda:0"), (2, "cpu", "cpu"), (2, "cuda:1", "cuda:1")],
)
def test_choice(monkeypatch, gpus, name, chosen):
    with_gpus(monkeypatch, gpus)
    assert str(choose_device(name)) == chosen


@pytest.mark.parametrize(("gpus", "hint"), [(0, "--device cpu"), (2, "last GPU here is cuda:1")])
def test_missing_gpu(monkeypatch, gpus, hint):
    with_gpus(monkeypatch, gpus)
    with pytest.raises(DeviceUnavailableError, match=hint):
        choose_device("cuda:2")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "mps", ""])
def test_bad_name(name):
    with pytest.raises(DeviceError, match="use cpu, cuda or cuda:N"):
        choose_device(name)
