"""NVRTC, the kernel cache, launches and facts about the GPU."""

from warpsmith.runtime.cache import cache_root
from warpsmith.runtime.gpu import portable

__all__ = ["cache_root", "portable"]
