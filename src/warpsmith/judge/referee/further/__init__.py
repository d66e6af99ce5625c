"""The checks that are made on request."""
