"""The four operators as KernelBench problems: a folder each, with the problem and its solution."""

from pathlib import Path

NAMES = ("l1_norm", "logsumexp", "importance_sampling", "pairwise_readout")


def problem_path(name: str) -> Path:
    return Path(__file__).with_name(name) / "problem.py"


def solution_path(name: str) -> Path:
    return Path(__file__).with_name(name) / "solution.py"
