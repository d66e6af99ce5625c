"""Timers, error measures and the GPU's ceilings."""
