// All that a fast build and the support library know of each other.
//
// A solution sees the shim headers beside this one, which imitate PyTorch's. The support library
// sees PyTorch's own. The two can't meet in one file, so they talk through these plain types.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warpsmith::abi {

// The bytes of a real at::Tensor, which only the library may touch.
struct Tensor {
  void* impl;
};

struct Device {
  int8_t type, index;
};

struct Scalar {
  enum { Bool, Int, Float, Complex } kind;
  int64_t integer;
  double real, imaginary;
};

template <class T>
struct Span {
  const T* data;
  size_t size;
};

// Values on their way across, laid flat: a list is its length and then its items, an optional is
// a bool and then any value, and a tuple is just its items. They are read in the order written.
class Stack {
 public:
  Stack();
  Stack(const Stack&) = delete;
  ~Stack();

  void put(bool);
  void put(int64_t);
  void put(double);
  void put(Device);
  void put(const Scalar&);
  void put(const Tensor&);
  void put(Span<char>);

  void get(bool&);
  void get(int64_t&);
  void get(double&);
  void get(Device&);
  void get(Scalar&);
  void get(Tensor&);
  void get(Span<char>&);  // Valid for as long as the stack.

  struct Values;
  Values* values;
};

// Operators, by way of PyTorch's dispatcher.

struct Operator;
const Operator* find_operator(const char* name, const char* overload);
void call(const Operator*, Stack& arguments, Stack& results);

// Tensors. A dtype is the number of a c10::ScalarType, and likewise for the other enums.

enum class Property {
  Defined,
  DeviceIndex,
  Dim,
  Dtype,
  ElementSize,
  IsCpu,
  IsCuda,
  IsFloatingPoint,
  Layout,
  Nbytes,
  Numel,
  RequiresGrad,
  StorageOffset,
  SuggestedFormat
};

void construct(Tensor&);
void construct(Tensor&, const Tensor& from);
void destroy(Tensor&);
int64_t property(const Tensor&, Property);
Device device(const Tensor&);
Span<int64_t> sizes(const Tensor&);
Span<int64_t> strides(const Tensor&);
int64_t size(const Tensor&, int64_t dim);
int64_t stride(const Tensor&, int64_t dim);
bool is_contiguous(const Tensor&, int format);
void contiguous(const Tensor&, int format, Tensor& result);
void* data(const Tensor&, bool writable);
void* data(const Tensor&, bool writable, int dtype);
void convert(const Scalar&, int dtype, void* result);
Device parse_device(const char*);
const char* dtype_name(int dtype);

// Errors and warnings.

enum class Enum { ScalarType, TypeMeta, DeviceType };
enum class Error { Runtime, Index, Value, Type, NotImplemented };

struct Location {
  const char* function;
  const char* file;
  uint32_t line;
};

// Formats values as PyTorch's `operator<<` does, and spares each solution <sstream>.
class Message {
 public:
  Message();
  Message(const Message&) = delete;
  ~Message();

  void add(Span<char>);
  void add(int64_t);
  void add(uint64_t);
  void add(double);
  void add(const void*);
  void add(Device);
  void add(Span<int64_t>);
  void add(const Tensor&);
  void add(Enum, int value);

  const char* text();
  [[noreturn]] void raise(Error, Location);
  void warn(Location);

 private:
  struct Buffer;
  Buffer* buffer_;
};

// CUDA. A device of -1 is the current one.

int current_device();
int exchange_device(int device);
void restore_device(int device) noexcept;
void* stream(int device, bool current);
void check_cuda(int error, Location);

// Python bindings.

enum class Kind {
  None,
  Bool,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Float,
  Double,
  String,
  Tensor,
  Scalar,
  ScalarType,
  Device,
  IntArrayRef,
  Optional,
  Vector,
  Tuple
};

struct Type {
  Kind kind;
  Span<const Type*> items;
};

struct Keyword {
  const char* name;
  const Type* type;  // Of the default, or null if there is none.
  Stack* fallback;
};

struct Function {
  const char* name;
  const char* doc;
  const Type* arguments;
  const Type* result;
  Span<Keyword> keywords;
  bool torch_errors;  // Whether it was given to torch::wrap_pybind_function.
  void* callable;
  void (*invoke)(void* callable, Stack& arguments, Stack& result);
};

struct Module;
void define(Module*, const Function&);
void set_doc(Module*, const char*);

}  // namespace warpsmith::abi
