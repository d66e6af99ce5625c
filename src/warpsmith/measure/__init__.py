"""Timers, error measures and the card's ceilings."""
