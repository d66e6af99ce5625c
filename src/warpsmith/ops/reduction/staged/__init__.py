"""A block stages its lines through shared memory."""
