"""Inputs that the problem never draws, made from ones that it does."""
