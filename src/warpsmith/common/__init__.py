"""What the whole workbench shares: source files, diagnostics and statuses."""
