"""Decides whether an output is near enough to the reference's."""
