// Functions whose results and errors must be the same by the fast route and the stock one.
#include <ATen/AccumulateType.h>

#include <string>

static_assert(std::is_same_v<at::acc_type<float, false>, double>);
static_assert(std::is_same_v<at::acc_type<at::Half, true>, float>);
static_assert(std::is_same_v<at::acc_type<int, true>, int64_t>);

using torch::Tensor;

Tensor twice(Tensor x) {
  TORCH_CHECK(x.dim() == 2, "expected a matrix, got ", x.sizes(), " of ", x.dtype(), " (",
              x.scalar_type(), ") on ", x.device(), ' ', 1.5, " ", true);
  TORCH_CHECK(x.is_contiguous());
  auto y = torch::empty({x.size(0), x.size(-1)}, x.options());
  for (int64_t i = 0; i < x.numel(); ++i) y.data_ptr<float>()[i] = 2 * x.data_ptr<float>()[i];
  return y;
}

Tensor dispatched(const Tensor& x) {
  auto y = torch::zeros_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "dispatched", [&] {
    auto in = x.accessor<scalar_t, 2>(), out = y.accessor<scalar_t, 2>();
    for (int i = 0; i < in.size(0); ++i) out[i][1] = in[i][0] + scalar_t(1);
  });
  return y;
}

std::vector<Tensor> operators(Tensor x) {
  auto assigned = x.clone();
  assigned[0] = 3;
  assigned[1] = x[0] * 2;
  assigned[1] += 1;
  assigned /= x.abs() + 1;
  auto [values, indices] = x.max(1, true);
  auto out = torch::empty_like(x);
  torch::add_out(out, x, x, 3);
  const auto options = torch::TensorOptions().dtype(torch::kInt32).device(torch::kCPU);
  return {assigned,
          values,
          indices,
          out,
          1 - x,
          2 / x,
          -x,
          x > 0,
          x.sum({0}),
          x.sum(),
          torch::mean(x, 1),
          x.t().contiguous().view({-1}),
          torch::cat({x, x}, 1),
          torch::matmul(x, x.t()),
          x.to(torch::kFloat64),
          x.chunk(2, 1)[1],
          x.slice(1, 1),
          torch::full({2}, 7, options),
          torch::arange(4, torch::dtype(torch::kLong)),
          torch::gelu(x, "tanh"),
          x.clone().clamp_(0, 1),
          x.new_ones({2}),
          torch::empty({1, 2, 2, 2}, options.memory_format(at::MemoryFormat::ChannelsLast)).zero_(),
          torch::ones_like(x.t(), at::MemoryFormat::Contiguous),
          x.toType(at::kHalf),
          torch::conv1d(x.unsqueeze(0), torch::ones({1, x.size(0), 2}, x.options()))};
}

std::tuple<int64_t, double, bool, std::string, std::vector<int>> plain(int a, float b, bool c,
                                                                       const std::string& d,
                                                                       std::vector<int> e,
                                                                       uint8_t f, size_t g) {
  return {a + f + g, abs(b), !c, d + "!", e};
}

c10::optional<Tensor> maybe(c10::optional<Tensor> x, std::optional<double> scale) {
  if (!x.has_value()) return c10::nullopt;
  return *x * scale.value_or(2);
}

std::pair<Tensor, at::ScalarType> make(at::IntArrayRef sizes, at::Scalar value,
                                       at::ScalarType dtype, at::Device device) {
  return {torch::full(sizes, value, torch::device(device).dtype(dtype)), dtype};
}

double nested(std::vector<std::tuple<Tensor, int>> items) {
  double total = 0;
  for (auto& [x, weight] : items) total += x.sum().item<float>() * weight;
  return total;
}

void in_place(Tensor& x) { x.mul_(2); }
Tensor same(Tensor x) { return x.contiguous(); }
Tensor undefined() { return {}; }
int narrow_item(Tensor x) { return x.item<int>(); }

void fail(int how, Tensor x) {
  if (how == 0) throw std::invalid_argument("thrown");
  if (how == 1) AT_ERROR("error ", how);
  if (how == 2) x.size(9);
  if (how == 3) x.view({5});
  if (how == 4) x.accessor<float, 3>();
  if (how == 5) Tensor().data_ptr<float>();
  TORCH_CHECK_VALUE(how != 6, "value");
  TORCH_CHECK_INDEX(how != 7, "index ", how);
  if (how == 8) TORCH_WARN("careful with ", x.sizes());
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "Parity";
#define WRAPPED(name) m.def(#name, torch::wrap_pybind_function(name), #name)
  WRAPPED(twice);
  WRAPPED(dispatched);
  WRAPPED(operators);
  WRAPPED(plain);
  WRAPPED(make);
  WRAPPED(nested);
  WRAPPED(in_place);
  WRAPPED(same);
  WRAPPED(undefined);
  WRAPPED(narrow_item);
  WRAPPED(fail);
  m.def("fail_bare", &fail);
  m.def("maybe", &maybe, "Scales.", py::arg("x") = py::none(), py::arg("scale") = 3.0);
  m.def("which", [](double) { return 1; });
  m.def("which", [](int64_t) { return 2; }).def("which", [](const Tensor&) { return 3; });
}
