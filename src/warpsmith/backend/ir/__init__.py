"""The representation of a region."""
