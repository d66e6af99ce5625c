"""Device primitives for every operator: PTX, number formats and warp reductions."""
