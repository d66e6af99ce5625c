"""A bundled problem and its solution."""
