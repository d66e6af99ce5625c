// The CUDA side of what must be the same by the fast route and the stock one.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

template <class T>
using Matrix = torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits>;

template <class T>
__global__ void triple(const Matrix<T> x, Matrix<T> y) {
  y[blockIdx.x][threadIdx.x] = x[blockIdx.x][threadIdx.x] * T(3);
}

__global__ void nothing() {}

at::Tensor scale(at::Tensor x) {
  TORCH_CHECK(x.type().is_cuda(), "x is on ", x.device());
  const at::cuda::OptionalCUDAGuard optional_guard(device_of(x));
  const c10::cuda::CUDAGuard guard(x.device());
  auto y = torch::empty(x.sizes(), x.options());
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(
      x.scalar_type(), "scale", ([&] {
        triple<scalar_t><<<x.size(0), x.size(1), 0, at::cuda::getCurrentCUDAStream()>>>(
            x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(),
            y.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>());
      }));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

long stream() { return reinterpret_cast<long>(c10::cuda::getCurrentCUDAStream().stream()); }
int multiprocessors() { return at::cuda::getCurrentDeviceProperties()->multiProcessorCount; }

void bad_launch() {
  nothing<<<1, 4096>>>();
  AT_CUDA_CHECK(cudaGetLastError());
}
