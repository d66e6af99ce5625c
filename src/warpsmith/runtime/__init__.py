"""NVRTC, the kernel cache, launches and facts about the card."""
