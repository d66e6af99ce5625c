"""The solutions that the prompt shows. They are read as text, and never imported."""
