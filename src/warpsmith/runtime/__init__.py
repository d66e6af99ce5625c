"""NVRTC, the kernel cache, launches and facts about the card."""

from warpsmith.runtime.cache import cache_root
from warpsmith.runtime.card import portable

__all__ = ["cache_root", "portable"]
