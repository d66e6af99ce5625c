"""`warpsmith.l1_normalize`: its definition, public function, launch plans and kernels."""
