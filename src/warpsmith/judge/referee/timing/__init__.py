"""Times a solution and the reference, and sets both against the hardware's limit."""
