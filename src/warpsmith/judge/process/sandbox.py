"""What a worker may not see or do. docs/isolation.md says how far this goes."""

import ctypes
import errno
import os
import platform
import re
import resource
import signal
import socket
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from warpsmith.runtime import cache_root

MAX_FILE_BYTES = 4 << 30

_KEPT = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|CC|CXX|CPATH|MAX_JOBS|VIRTUAL_ENV|CONDA_PREFIX"
    r"|XDG_CACHE_HOME|(LD_)?LIBRARY_PATH|C(PLUS)?_INCLUDE_PATH|PYTHON(HOME|USERBASE|NOUSERSITE)"
    r"|(LC|CUDA|CUDNN|CUBLAS|NVCC|NVIDIA|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|OMP|MKL|WARPSMITH)_.*"
    r"|(THUNDERKITTENS|TK|TILELANG|CUTLASS|CUTE_DSL|HELION)_.*"
    r"|(HF|HUGGINGFACE|TRANSFORMERS)_(\w+_)?(HOME|CACHE|OFFLINE)"
)
_FOLDER = re.compile(r".*_(HOME|CACHE|ROOT|DIR)")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 22, 36, 38
_IO_URING_SETUP, _LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 425, 444, 446
_CAPABILITY_VERSION, _FILE_CAPABILITIES = 0x20080522, 0b1111
_AUDIT_ARCH_AND_SOCKET_CALL = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}

_libc = ctypes.CDLL(None, use_errno=True)


def environment() -> dict[str, str]:
    """The server's environment: what compilers and CUDA need, and nothing else of ours."""
    cache = cache_root()
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "GOMP_SPINCOUNT": "10000",  # The referee's idle threads must not spin through a timing.
    }
    kept = named_variables(n for n in os.environ if _KEPT.fullmatch(n) and not _SECRET.search(n))
    fixed = {
        "PATH": os.pathsep.join([kept.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in _import_path()),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "PYTHONWARNINGS": "ignore:resource_tracker",  # It cleans up after every killed pool.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking for a GPU must not start CUDA.
        "WARPSMITH_CACHE_DIR": str(cache),
    }
    return defaults | kept | fixed


def named_variables(names: Iterable[str]) -> dict[str, str]:
    """Those that are set. A relative folder is made absolute, since a job works elsewhere."""
    values = {name: os.environ[name] for name in names if name in os.environ}
    folders = (n for n, v in values.items() if _FOLDER.fullmatch(n) and v and os.path.isdir(v))  # noqa: PTH112
    return values | {name: str(Path(values[name]).absolute()) for name in folders}


def _import_path() -> list[str]:
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return [*inherited, str(Path(__file__).parents[3])]


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def confine() -> list[str]:
    """Confines this process and its descendants for good. Says what the system did not allow."""
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    size = MAX_FILE_BYTES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILE_BYTES)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _drop_capabilities()
    gaps = []
    if not _forbid_network():
        gaps.append("This system has no seccomp filters, so the solution could use the network.")
    if not _hide_other_processes():
        gaps.append("This system has no Landlock, so the solution could look into other processes.")
    return gaps


def _drop_capabilities() -> None:
    """Root keeps its right to files, but not those that see through the other guards."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable: low words, then high.
    if _libc.capget(header, sets) == 0:
        kept = (ctypes.c_uint32 * 6)(*(word & _FILE_CAPABILITIES for word in sets[:3]))
        _libc.capset(header, kept)


def _forbid_network() -> bool:
    """Refuses every socket but the local kind, which CUDA needs, and io_uring, which makes them."""
    if platform.machine() not in _AUDIT_ARCH_AND_SOCKET_CALL:
        return False
    arch, socket_call = _AUDIT_ARCH_AND_SOCKET_CALL[platform.machine()]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    program = [  # Operation, lines to skip if true, lines to skip if false, operand.
        (load, 0, 0, 4),  # The calling convention.
        (if_equal, 0, 7, arch),
        (load, 0, 0, 0),  # The call's number.
        (if_at_least, 5, 0, 0x40000000),  # x32 calls.
        (if_equal, 4, 0, _IO_URING_SETUP),
        (if_equal, 0, 2, socket_call),
        (load, 0, 0, 16),  # The first argument.
        (if_equal, 0, 1, socket.AF_UNIX),
        (give, 0, 0, 0x7FFF0000),  # Allow.
        (give, 0, 0, 0x00050000 | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    return _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(header))


def _hide_other_processes() -> bool:
    """Enters a Landlock domain, from which no outside process's memory or environment is readable.

    A domain must forbid something: TCP from version 4, and signals to the outside from version 6.
    File rules are left out, since they would break renames between folders.
    """
    version = _syscall(_LANDLOCK_CREATE_RULESET, 0, 0, 1)
    if version < 4:
        return False
    rules = ctypes.create_string_buffer(struct.pack("QQQ", 0, 0b11, 0b10 if version >= 6 else 0))
    ruleset = _syscall(_LANDLOCK_CREATE_RULESET, ctypes.addressof(rules), 24, 0)
    if ruleset < 0:
        return False
    try:
        return _syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


def _prctl(option: int, first: int, second: int = 0) -> bool:
    return bool(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))) == 0)


def _syscall(*arguments: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, arguments)))
