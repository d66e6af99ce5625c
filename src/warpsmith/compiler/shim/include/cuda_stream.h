// Stands in for <c10/cuda/CUDAStream.h>.
#pragma once

#include "cuda_check.h"

namespace c10::cuda {

inline DeviceIndex current_device() { return DeviceIndex(warpsmith::abi::current_device()); }

class CUDAStream {
 public:
  explicit CUDAStream(void* stream) : stream_(static_cast<cudaStream_t>(stream)) {}
  cudaStream_t stream() const { return stream_; }
  operator cudaStream_t() const { return stream_; }

 private:
  cudaStream_t stream_;
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex device = -1) {
  return CUDAStream(warpsmith::abi::stream(device, true));
}
inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) {
  return CUDAStream(warpsmith::abi::stream(device, false));
}

}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
}
