"""An MLP on the edges of a list, aggregated for each node."""
