// CUDA streams, devices and errors. Built only where PyTorch has CUDA.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include "../include/abi.h"

namespace warpsmith::abi {

int current_device() { return c10::cuda::current_device(); }
int exchange_device(int device) { return c10::cuda::ExchangeDevice(device); }
void restore_device(int device) noexcept { C10_CUDA_CHECK_WARN(c10::cuda::MaybeSetDevice(device)); }

void* stream(int device, bool current) {
  using namespace c10::cuda;
  return (current ? getCurrentCUDAStream(device) : getDefaultCUDAStream(device)).stream();
}

void check_cuda(int error, Location at) {
  c10::cuda::c10_cuda_check_implementation(error, at.file, at.function, at.line, true);
}

}  // namespace warpsmith::abi
