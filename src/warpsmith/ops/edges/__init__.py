"""Kernels for a two-layer MLP on a list of edges. `edge_mlp` runs on them, and so does
`pairwise_readout` where its layers are wide."""
