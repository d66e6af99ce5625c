"""A thread for each line."""
