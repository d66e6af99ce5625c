"""`warpsmith.pairwise_readout`: its definition, public function, launch plans and kernels."""
