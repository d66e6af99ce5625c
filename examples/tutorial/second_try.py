"""A second try, which builds and is wrong: each warp keeps its own sum."""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = """
#include <c10/cuda/CUDAStream.h>

// A block takes a row.
__global__ void normalize(const float* x, const float* weight, float* y, int width) {
  x += (long)blockIdx.x * width;
  y += (long)blockIdx.x * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += x[i] * x[i];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  const float scale = rsqrtf(sum / width + 1e-6f);
  for (int i = threadIdx.x; i < width; i += blockDim.x) y[i] = x[i] * scale * weight[i];
}

torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight) {
  auto y = torch::empty_like(x);
  normalize<<<x.size(0), 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), weight.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
  return y;
}
"""
DECLARATION = "torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight);"
extension = load_inline("rms_norm", DECLARATION, CUDA, functions=["rms_norm"])


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return extension.rms_norm(x, self.weight)
