"""`warpsmith.importance_sampling`: its definition, public function, launch plans and kernels."""
