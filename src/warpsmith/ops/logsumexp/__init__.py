"""`warpsmith.logsumexp`: its definition, public function, launch plans and kernels."""
