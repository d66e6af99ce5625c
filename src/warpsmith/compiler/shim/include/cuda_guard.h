// Stands in for <c10/cuda/CUDAGuard.h>.
#pragma once

#include "cuda_stream.h"

namespace c10::cuda {

class OptionalCUDAGuard {
 public:
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) {
    if (index && *index != -1) before_ = warpsmith::abi::exchange_device(*index);
  }
  explicit OptionalCUDAGuard(std::optional<Device> device) {
    if (!device) return;
    TORCH_CHECK(device->is_cuda(),
                "CUDAGuardImpl initialized with non-CUDA DeviceType: ", device->type());
    if (device->has_index()) before_ = warpsmith::abi::exchange_device(device->index());
  }
  OptionalCUDAGuard(const OptionalCUDAGuard&) = delete;
  ~OptionalCUDAGuard() {
    if (before_ != -1) warpsmith::abi::restore_device(before_);
  }

 private:
  int before_ = -1;
};

class CUDAGuard {
 public:
  explicit CUDAGuard(DeviceIndex index) : guard_(std::optional<DeviceIndex>(index)) {}
  explicit CUDAGuard(Device device) : guard_(std::optional<Device>(device)) {}

 private:
  OptionalCUDAGuard guard_;
};

}  // namespace c10::cuda
