"""Starts, confines and talks to the judge's child processes. Nothing here imports torch."""
