"""Says where a solution's time goes: each kernel's share of the GPU's limits, and its bottleneck.

api         judges the solution, then has its launches recorded
target      runs the model under a profiler, in a confined process
ncu         Nsight Compute's command line and output
launch      what is known of one launch
bottleneck  the likely cause of its time
specs       the GPU's limits
"""

from warpsmith.judge.profile.api import Profiler, profile
from warpsmith.judge.profile.report import KernelProfile, Profile

__all__ = ["KernelProfile", "Profile", "Profiler", "profile"]
