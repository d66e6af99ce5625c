"""The operators: one folder each, and the device code that they share."""
