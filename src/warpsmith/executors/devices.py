"""The devices that a judge could use. Only torch knows, so a child process is asked."""

import dataclasses
import json
import platform
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from warpsmith.judge import JUDGE_VERSION, UsageError
from warpsmith.judge.process import sandbox


@dataclass(frozen=True)
class Device:
    """A GPU, or a machine's CPU."""

    torch_name: str
    """Such as `cuda:1`."""
    name: str
    host: str
    identity: str
    """Tells it from others of its kind, whose timings it does not share."""
    arch: str | None
    versions: Mapping[str, str | None]
    judge_version: int = JUDGE_VERSION

    def jobs_at_once(self, cores: float) -> int:
        """Up to 8 checks share a GPU, with two processes each. One on a CPU uses all its cores."""
        return 1 if self.torch_name == "cpu" else max(1, min(8, int(cores) // 2))


def find_devices(device: str | None) -> list[Device]:
    """`cuda` is every visible GPU, and None falls back to the CPU. Raises `UsageError`."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as m; m._answer({device!r})"]
    done = subprocess.run(command, capture_output=True, text=True, env=sandbox.environment())
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(last_words or "PyTorch does not start on this machine")
    return [Device(**fields) for fields in json.loads(done.stdout.splitlines()[-1])]


def _survey(wanted: str | None) -> list[Device]:
    import torch

    from warpsmith.measure.device import DeviceError, choose_device, software_versions

    try:
        device, versions = choose_device(wanted), software_versions()
    except DeviceError as error:
        sys.exit(str(error))
    host = platform.node()
    if device.type == "cpu":
        identity = f"{host}, {torch.get_num_threads()} threads"
        return [Device("cpu", f"{platform.machine()} CPU", host, identity, None, versions)]
    gpus = []
    for index in [device.index] if ":" in (wanted or "") else range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        arch = f"sm_{gpu.major}{gpu.minor}"
        gpus.append(Device(f"cuda:{index}", gpu.name, host, str(gpu.uuid), arch, versions))
    return gpus


def _answer(wanted: str | None) -> None:
    print(json.dumps([dataclasses.asdict(device) for device in _survey(wanted)]))
