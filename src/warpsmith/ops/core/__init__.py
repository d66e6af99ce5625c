"""What the operators share: device code, the plan for lines, and the ties to PyTorch."""
