"""The fast build: small headers that stand in for PyTorch's, and the library behind them."""
