"""Timers, error measures and the GPU's roofline."""
