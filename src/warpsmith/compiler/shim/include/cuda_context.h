// Stands in for <ATen/cuda/CUDAContext.h>, less the handles of cuBLAS and its kin.
#pragma once

#include "cuda_stream.h"
#include "tensor.h"

#define AT_CUDA_CHECK(EXPR) C10_CUDA_CHECK(EXPR)

namespace at::cuda {

inline cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
  static std::vector<cudaDeviceProp> all = [] {
    int count = 0;
    C10_CUDA_CHECK(cudaGetDeviceCount(&count));
    std::vector<cudaDeviceProp> all(count);
    for (int i = 0; i < count; ++i) C10_CUDA_CHECK(cudaGetDeviceProperties(&all[i], i));
    return all;
  }();
  return &all.at(device == -1 ? current_device() : device);
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }

}  // namespace at::cuda
