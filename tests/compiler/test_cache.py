import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from warpsmith.compiler import ToolchainError
from warpsmith.compiler.toolchain import cache

pytestmark = pytest.mark.usefixtures("empty_cache")


def writing(data):
    return lambda folder: (folder / "data").write_bytes(data)


def test_parallel_builds_do_the_work_once():
    calls = []

    def fill(folder):
        calls.append(folder)
        time.sleep(0.2)
        (folder / "data").write_text("whole")

    with ThreadPoolExecutor(6) as pool:
        entries = list(pool.map(lambda _: cache.make("key", fill), range(6)))
    assert len(calls) == 1
    assert {(entry / "data").read_text() for entry in entries} == {"whole"}


def test_a_killed_build_neither_counts_nor_blocks():
    script = (
        "import os\nfrom warpsmith.compiler.toolchain import cache\n"
        "cache.make('key', lambda f: ((f / 'data').write_text('half'), os.kill(os.getpid(), 9)))"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -9
    [left] = cache.root().glob("tmp-*")
    os.utime(left, (0, 0))
    assert cache.find("key") is None
    entry = cache.make("key", writing(b"whole"), deadline=time.monotonic() + 30)
    assert (entry / "data").read_text() == "whole"
    assert list(cache.root().iterdir()) == [entry]


def test_work_in_progress_is_left_alone():
    with cache.scratch() as folder:
        os.utime(folder, (0, 0))
        cache.make("key", writing(b""))
        assert folder.exists()


def test_a_damaged_entry_is_built_again():
    (cache.make("key", writing(b"whole")) / "data").write_text("hole")
    assert (cache.make("key", writing(b"again")) / "data").read_text() == "again"


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("WARPSMITH_BUILD_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        os.utime(cache.make(key, writing(os.urandom(300_000))), (age, age))
    cache.find("a")
    cache.make("d", writing(os.urandom(300_000)))
    assert sorted(entry.name for entry in cache.root().iterdir()) == ["a", "c", "d"]


def test_a_full_disk_is_the_machines_fault():
    def fill(_):
        raise OSError(28, "No space left on device")

    with pytest.raises(ToolchainError, match="No space left"):
        cache.make("key", fill)
    assert list(cache.root().iterdir()) == []


def test_entries_travel_to_another_cache(tmp_path, monkeypatch):
    cache.make("abc123", writing(b"built"))
    parcel = cache.pack(["abc123", "evicted"])
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "other"))
    cache.unpack(parcel)
    assert (cache.find("abc123") / "data").read_text() == "built"
