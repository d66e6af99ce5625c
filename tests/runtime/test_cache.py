import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from warpsmith.runtime import cache, cache_root, nvrtc
from warpsmith.runtime.plan import KernelInstance

SOURCE = '#include "step.cuh"\ntemplate <int N> __global__ void add(int* x) { *x += N * STEP; }\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "step.cuh").write_text("#ifndef STEP\n#define STEP 3\n#endif\n")
    (tmp_path / "add.cu").write_text(SOURCE)
    return KernelInstance(tmp_path / "add.cu", "add<1>")


@pytest.fixture
def builds(monkeypatch):
    seen, build = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *given: seen.append(given) or build(*given))
    return seen


def test_a_kernel_is_built_once(kernel, builds):
    first = nvrtc.compile_kernel(kernel, 80)
    assert first.cubin.startswith(b"\x7fELF")
    assert nvrtc.compile_kernel(kernel, 80) == first
    assert len(builds) == 1


def test_all_that_shapes_the_code_is_in_the_key(kernel, builds, monkeypatch):
    nvrtc.compile_kernel(kernel, 80)
    nvrtc.compile_kernel(kernel, 90)
    nvrtc.compile_kernel(KernelInstance(kernel.source, "add<2>"), 80)
    nvrtc.compile_kernel(KernelInstance(kernel.source, kernel.name, ("STEP=4",)), 80)
    kernel.source.write_text(SOURCE.replace("+=", "-="))
    nvrtc.compile_kernel(kernel, 80)
    kernel.source.with_name("step.cuh").write_text("#define STEP 5\n")
    nvrtc.compile_kernel(kernel, 80)
    monkeypatch.setattr(nvrtc, "_version", lambda: [99, 0])
    nvrtc.compile_kernel(kernel, 80)
    assert len(builds) == 7


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
def test_a_damaged_entry_is_rebuilt(kernel, builds, folder, damage):
    sound = nvrtc.compile_kernel(kernel, 80)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert nvrtc.compile_kernel(kernel, 80) == sound
    assert nvrtc.compile_kernel(kernel, 80) == sound
    assert len(builds) == 2


def test_a_kernel_that_does_not_build_says_why(kernel):
    kernel.source.write_text(SOURCE.replace("STEP;", "stride;"))
    with pytest.raises(nvrtc.KernelBuildError, match=r"(?s)add<1>.*stride"):
        nvrtc.compile_kernel(kernel, 80)


def test_sources_may_lie_under_any_path(kernel, tmp_path):
    elsewhere = tmp_path / "naïve folder"
    elsewhere.mkdir()
    for name in ("add.cu", "step.cuh"):
        shutil.copy(tmp_path / name, elsewhere)
    assert nvrtc.compile_kernel(KernelInstance(elsewhere / "add.cu", "add<1>"), 80).cubin


def test_a_home_that_cannot_be_written_is_passed_over(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.write_text("a file, so that not even root can make a folder in it")
    monkeypatch.delenv("WARPSMITH_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(cache.tempfile, "gettempdir", lambda: str(tmp_path))
    assert cache_root() == tmp_path / f"warpsmith-{os.getuid()}"
    assert cache.cached("key", lambda: b"first") == b"first"
    assert cache.cached("key", lambda: b"second") == b"first"


def test_a_failed_write_loses_nothing(folder):
    folder.parent.mkdir()
    folder.write_text("in the way")
    assert cache.cached("key", lambda: b"content") == b"content"


def test_processes_share_the_cache(folder):
    script = (
        "from warpsmith.runtime.cache import cached\n"
        "for i in range(200): assert cached(str(i), lambda: bytes([i]) * 9999) == bytes([i]) * 9999"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(cache.__file__).parents[2])}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(4)
    ]
    assert [process.wait() for process in processes] == [0] * 4
    assert len(list(folder.iterdir())) == 200
