"""The operators beside their peers and the limit."""
