"""Finds and runs the compilers, reads their logs, and caches what they build."""
