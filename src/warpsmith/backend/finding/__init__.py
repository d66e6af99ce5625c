"""Finds regions in the graphs that Inductor is about to compile."""
