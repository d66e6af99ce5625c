"""Fast `load_inline` builds, their diagnostics, lint and disassembly."""
