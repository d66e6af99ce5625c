// Stands in for <c10/cuda/CUDAException.h>.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core.h"

#define C10_CUDA_CHECK(EXPR)                                       \
  do {                                                             \
    const cudaError_t warpsmith_error = EXPR;                      \
    ::warpsmith::abi::check_cuda(warpsmith_error, WARPSMITH_HERE); \
  } while (0)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
