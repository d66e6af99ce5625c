"""What the referee and the worker both need: loading models, and exchanging their tensors."""
