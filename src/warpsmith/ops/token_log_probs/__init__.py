"""The losses of a language model: `token_log_probs`, `cross_entropy` and their relatives."""
