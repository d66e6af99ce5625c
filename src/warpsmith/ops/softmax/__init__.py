"""`warpsmith.softmax` and `log_softmax`: their public functions, launch plans and kernels."""
