"""Kernels that reduce each line of a tensor, with a folder for each family."""
