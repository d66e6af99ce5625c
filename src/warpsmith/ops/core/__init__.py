"""What connects every operator to PyTorch: checks, registration and derivatives."""
