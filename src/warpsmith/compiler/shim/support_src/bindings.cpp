// Binds a described function with the real pybind11, so that conversions, overloads, keywords,
// docstrings and errors are those of a stock build.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "values.h"

namespace warpsmith::abi {
namespace {

using py::detail::make_caster;

template <class T>
struct Tag {
  using type = T;
};

// Calls the visitor with the C++ type of a kind that has no items.
template <class Visitor>
auto visit_leaf(Kind kind, Visitor visitor) {
  switch (kind) {
    case Kind::Bool:
      return visitor(Tag<bool>());
    case Kind::Int8:
      return visitor(Tag<int8_t>());
    case Kind::UInt8:
      return visitor(Tag<uint8_t>());
    case Kind::Int16:
      return visitor(Tag<int16_t>());
    case Kind::UInt16:
      return visitor(Tag<uint16_t>());
    case Kind::Int32:
      return visitor(Tag<int32_t>());
    case Kind::UInt32:
      return visitor(Tag<uint32_t>());
    case Kind::Int64:
      return visitor(Tag<int64_t>());
    case Kind::UInt64:
      return visitor(Tag<uint64_t>());
    case Kind::Float:
      return visitor(Tag<float>());
    case Kind::Double:
      return visitor(Tag<double>());
    case Kind::String:
      return visitor(Tag<std::string>());
    case Kind::Tensor:
      return visitor(Tag<at::Tensor>());
    case Kind::Scalar:
      return visitor(Tag<at::Scalar>());
    case Kind::ScalarType:
      return visitor(Tag<at::ScalarType>());
    case Kind::Device:
      return visitor(Tag<at::Device>());
    default:
      TORCH_INTERNAL_ASSERT(false, "not a leaf: ", int(kind));
  }
}

// The type in which a value lies on a stack.
template <class T>
using Flat =
    std::conditional_t<std::is_enum_v<T> || (std::is_integral_v<T> && !std::is_same_v<T, bool>),
                       int64_t, std::conditional_t<std::is_floating_point_v<T>, double, T>>;

std::string name_of(const Type& type);

std::string item_names(const Type& type, const char* before, const char* after) {
  std::string names;
  for (size_t i = 0; i < type.items.size; ++i) {
    names += (i ? ", " : "") + (before + name_of(*type.items.data[i]) + after);
  }
  return names;
}

// pybind11's name for a container of objects, with the real items in their place.
template <class Container>
std::string container_name(const Type& type) {
  std::string name = make_caster<Container>::name.text;
  return name.replace(name.find("object"), strlen("object"), item_names(type, "", ""));
}

std::string name_of(const Type& type) {
  switch (type.kind) {
    case Kind::None:
      return "None";
    case Kind::IntArrayRef:
      return make_caster<at::IntArrayRef>::name.text;
    case Kind::Optional:
      return container_name<std::optional<py::object>>(type);
    case Kind::Vector:
      return container_name<std::vector<py::object>>(type);
    case Kind::Tuple:
      return container_name<std::tuple<py::object>>(type);
    default:
      return visit_leaf(type.kind, [](auto tag) -> std::string {
        return make_caster<typename decltype(tag)::type>::name.text;
      });
  }
}

bool from_python(const Type& type, py::handle object, bool convert, Stack& stack) {
  switch (type.kind) {
    case Kind::Optional:
      stack.put(!object.is_none());
      return object.is_none() || from_python(*type.items.data[0], object, convert, stack);
    case Kind::IntArrayRef: {
      make_caster<at::IntArrayRef> caster;
      if (!caster.load(object, convert)) return false;
      const at::IntArrayRef& items = caster;
      stack.put(int64_t(items.size()));
      for (const int64_t item : items) stack.put(item);
      return true;
    }
    case Kind::Vector: {
      make_caster<std::vector<py::object>> caster;
      if (!caster.load(object, convert)) return false;
      const std::vector<py::object>& items = caster;
      stack.put(int64_t(items.size()));
      for (const auto& item : items) {
        if (!from_python(*type.items.data[0], item, convert, stack)) return false;
      }
      return true;
    }
    case Kind::Tuple: {
      if (!py::isinstance<py::sequence>(object) || py::len(object) != type.items.size) return false;
      const auto items = py::reinterpret_borrow<py::sequence>(object);
      for (size_t i = 0; i < type.items.size; ++i) {
        if (!from_python(*type.items.data[i], py::object(items[i]), convert, stack)) return false;
      }
      return true;
    }
    default:
      return visit_leaf(type.kind, [&](auto tag) {
        using T = typename decltype(tag)::type;
        make_caster<T> caster;
        if (!caster.load(object, convert)) return false;
        stack.values->items.emplace_back(Flat<T>(py::detail::cast_op<T&&>(std::move(caster))));
        return true;
      });
  }
}

py::object to_python(const Type& type, Stack::Values& flat) {
  switch (type.kind) {
    case Kind::None:
      return py::none();
    case Kind::Optional:
      return flat.take().toBool() ? to_python(*type.items.data[0], flat) : py::none();
    case Kind::IntArrayRef: {
      std::vector<int64_t> items(flat.take().toInt());
      for (auto& item : items) item = flat.take().toInt();
      return py::cast(at::IntArrayRef(items));
    }
    case Kind::Vector: {
      py::list items(flat.take().toInt());
      for (size_t i = 0; i < items.size(); ++i) items[i] = to_python(*type.items.data[0], flat);
      return std::move(items);
    }
    case Kind::Tuple: {
      py::tuple items(type.items.size);
      for (size_t i = 0; i < items.size(); ++i) items[i] = to_python(*type.items.data[i], flat);
      return std::move(items);
    }
    default:
      return visit_leaf(type.kind, [&](auto tag) -> py::object {
        using T = typename decltype(tag)::type;
        return py::cast(T(std::move(flat.take()).template to<Flat<T>>()));
      });
  }
}

py::handle dispatch(py::detail::function_call& call) {
  const Function& function = *static_cast<const Function*>(call.func.data[0]);
  const auto types = function.arguments->items;
  Stack arguments, result;
  for (size_t i = 0; i < types.size; ++i) {
    if (!from_python(*types.data[i], call.args[i], call.args_convert[i], arguments)) {
      return PYBIND11_TRY_NEXT_OVERLOAD;
    }
  }
  const auto invoke = [&] { function.invoke(function.callable, arguments, result); };
  if (function.torch_errors) {
    HANDLE_TH_ERRORS
    invoke();
    END_HANDLE_TH_ERRORS_PYBIND
  } else {
    invoke();
  }
  return to_python(*function.result, *result.values).release();
}

// Does at run time what cpp_function's constructor does with templates.
struct DescribedFunction : py::cpp_function {
  DescribedFunction(const py::module_& module, const Function& function) {
    auto record = make_function_record();
    const auto annotate = [&](const auto& attribute) {
      py::detail::process_attribute<std::decay_t<decltype(attribute)>>::init(attribute,
                                                                             record.get());
    };
    const py::object overloads = py::getattr(module, function.name, py::none());
    record->impl = dispatch;
    record->data[0] = new Function(function);  // Modules are never unloaded.
    record->nargs_pos = function.arguments->items.size;
    annotate(py::name(function.name));
    annotate(py::scope(module));
    annotate(py::sibling(overloads));
    if (function.doc) annotate(function.doc);
    for (const Keyword& keyword : c10::ArrayRef(function.keywords.data, function.keywords.size)) {
      if (keyword.type) {
        annotate(py::arg(keyword.name) = to_python(*keyword.type, *keyword.fallback->values));
        delete keyword.fallback;
      } else {
        annotate(py::arg(keyword.name));
      }
    }
    const std::string signature =
        "(" + item_names(*function.arguments, "{", "}") + ") -> " + name_of(*function.result);
    const std::type_info* const no_classes[] = {nullptr};
    initialize_generic(std::move(record), signature.c_str(), no_classes,
                       function.arguments->items.size);
  }
};

py::module_ real(Module* module) {
  return py::reinterpret_borrow<py::module_>(reinterpret_cast<PyObject*>(module));
}

}  // namespace

void define(Module* module, const Function& function) {
  real(module).add_object(function.name, DescribedFunction(real(module), function), true);
}

void set_doc(Module* module, const char* text) { real(module).doc() = text; }

// Runs a solution's PYBIND11_MODULE body. Python calls this through ctypes, holding the GIL.
extern "C" void warpsmith_bind(void (*initialize)(Module*), Module* module) {
  try {
    initialize(module);
  } catch (py::error_already_set& error) {
    py::raise_from(error, PyExc_ImportError, "initialization failed");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ImportError, error.what());
  }
}

}  // namespace warpsmith::abi
