from torch import nn
from torch.utils.cpp_extension import load_inline

CPP = r"""
#include <torch/extension.h>

torch::Tensor add(torch::Tensor a, torch::Tensor b) {
  auto out = torch::empty_like(a);
  const float *x = a.data_ptr<float>(), *y = b.data_ptr<float>();
  float* z = out.data_ptr<float>();
  for (int64_t i = 0, n = a.numel(); i < n; i++) z[i] = x[i] + y[i];
  return out;
}
"""

extension = load_inline(name="add", cpp_sources=CPP, functions=["add"], extra_cflags=["-O3"])


class ModelNew(nn.Module):
    def forward(self, a, b):
        return extension.add(a.contiguous(), b.contiguous())
