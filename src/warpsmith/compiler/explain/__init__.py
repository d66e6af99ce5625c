"""Places a compiler's errors in the solution's file, and adds hints."""
