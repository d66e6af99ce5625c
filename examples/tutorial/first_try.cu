// A first try, which does not build.
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

// A block takes a row.
__global__ void normalize(const float* x, const float* weight, float* y, int width) {
  x += (long)blockIdx.x * width;
  y += (long)blockIdx.x * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += x[i] * x[i];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(sum, step);
  const float scale = rsqrtf(sum / width + 1e-6f);
  for (int i = threadIdx.x; i < width; i += blockDim.x) y[i] = x[i] * scale * weight[i];
}

torch::Tensor forward(torch::Tensor x, torch::Tensor weight) {
  auto y = torch::empty_like(x);
  normalize<<<x.size(0), 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), weight.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
  return y;
}
