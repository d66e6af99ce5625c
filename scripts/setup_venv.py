"""Sets up .venv with Warpsmith, and with --dev the development tools too.

If the Python that runs this has a recent CUDA build of torch, .venv borrows it. Otherwise it gets
the version in requirements-dev.txt. An existing .venv is kept, and only brought up to date.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
OLDEST_PYTHON = (3, 11)
OLDEST_TORCH = (2, 9)
ALWAYS_PINNED = {"clang-format", "mypy", "ruff"}  # Their verdicts change from version to version.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dev", action="store_true", help="also install linters and test tools")
    dev = parser.parse_args().dev
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("Warpsmith needs Python 3.11 or newer: name one with `make PYTHON=python3.12`.")
    if not PYTHON.exists():
        create(folders_with_cuda_torch())

    pins = read_pins()
    link = site_packages() / "borrowed.pth"
    borrowed = installed(link.read_text().splitlines()) if link.exists() else set()
    pins = {name: pin for name, pin in pins.items() if name not in borrowed - ALWAYS_PINNED}
    if "torch" not in borrowed | installed([site_packages()]):
        print(f"Installing {pins['torch']}, which can take minutes.", flush=True)
        pip_install([pins["torch"]], without_cuda_libraries(pins, set(pins)))
    # A CUDA build of torch chooses its own CUDA libraries.
    pins = without_cuda_libraries(pins, installed([site_packages()]))
    pins.pop("torch", None)

    print(f"Installing Warpsmith{' and the development tools' if dev else ''}.", flush=True)
    # With no isolated build, a machine that already has every dependency needs no network.
    pip_install(["setuptools>=77"], pins)
    tools = pins.values() if dev else ()
    pip_install(["--no-build-isolation", "--editable", ROOT, *tools], pins)


def folders_with_cuda_torch():
    """This Python's package folders, if they hold a CUDA build of torch that Warpsmith can use."""
    if util.find_spec("torch") is None:
        return []
    import torch

    if torch.version.cuda is None:
        return []
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        print(f"torch {torch.__version__} is too old for Warpsmith: .venv gets its own.")
        return []
    print(f"Using the installed torch {torch.__version__}.")
    folders = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys([*folders, str(Path(torch.__file__).parent.parent)]))


def create(borrowed_folders):
    try:
        venv.create(VENV, symlinks=True, with_pip="pip" not in installed(borrowed_folders))
    except BaseException:
        shutil.rmtree(VENV, ignore_errors=True)  # Or the next run would take it for finished.
        raise
    # A .pth file, because --system-site-packages can't see into another virtual environment.
    if borrowed_folders:
        (site_packages() / "borrowed.pth").write_text("\n".join(borrowed_folders) + "\n")


def site_packages():
    return next(VENV.glob("lib/python*/site-packages"))


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def installed(folders):
    found = metadata.distributions(path=[str(folder) for folder in folders])
    return {canonical(package.metadata["Name"] or "") for package in found}


def read_pins():
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    pins = [pin for line in lines if (pin := line.partition("#")[0].strip())]
    return {canonical(re.match(r"[\w.-]+", pin)[0]): pin for pin in pins}


def without_cuda_libraries(pins, among):
    dropped = {name for name in among if name.startswith(("cuda-", "nvidia-cuda-"))}
    return {name: pin for name, pin in pins.items() if name not in dropped}


def pip_install(arguments, pins):
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        # A constraint may not name extras.
        constraints.write(re.sub(r"\[.*?\]", "", "\n".join(pins.values())))
        constraints.flush()
        pip = [PYTHON, "-m", "pip", "install", "-qq", "--disable-pip-version-check"]
        if subprocess.run([*pip, "--constraint", constraints.name, *arguments]).returncode:
            sys.exit("pip failed, for the reason above. Mend that and run make again.")


if __name__ == "__main__":
    main()
