"""Fused CUDA operators for PyTorch, and a workbench for writing the next kernel."""
