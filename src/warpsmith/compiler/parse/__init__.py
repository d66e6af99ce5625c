"""Reads a solution's `load_inline` calls and their C++, with no compiler."""
