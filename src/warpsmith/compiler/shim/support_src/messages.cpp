// Errors and warnings.
#include <ATen/core/Formatting.h>

#include <sstream>

#include "values.h"

namespace warpsmith::abi {

struct Message::Buffer {
  std::ostringstream out;
  std::string text;
};

Message::Message() : buffer_(new Buffer) {}
Message::~Message() { delete buffer_; }

void Message::add(Span<char> x) { buffer_->out.write(x.data, x.size); }
void Message::add(int64_t x) { buffer_->out << x; }
void Message::add(uint64_t x) { buffer_->out << x; }
void Message::add(double x) { buffer_->out << x; }
void Message::add(const void* x) { buffer_->out << x; }
void Message::add(Device x) { buffer_->out << real(x); }
void Message::add(Span<int64_t> x) { buffer_->out << at::IntArrayRef(x.data, x.size); }
void Message::add(const Tensor& x) { buffer_->out << real(x); }

void Message::add(Enum type, int value) {
  if (type == Enum::ScalarType) buffer_->out << at::ScalarType(value);
  if (type == Enum::TypeMeta) buffer_->out << c10::scalarTypeToTypeMeta(at::ScalarType(value));
  if (type == Enum::DeviceType) buffer_->out << at::DeviceType(value);
}

const char* Message::text() { return (buffer_->text = buffer_->out.str()).c_str(); }

void Message::raise(Error error, Location at) {
  const c10::SourceLocation where{at.function, at.file, at.line};
  switch (error) {
    case Error::Index:
      throw c10::IndexError(where, text());
    case Error::Value:
      throw c10::ValueError(where, text());
    case Error::Type:
      throw c10::TypeError(where, text());
    case Error::NotImplemented:
      throw c10::NotImplementedError(where, text());
    default:
      throw c10::Error(where, text());
  }
}

void Message::warn(Location at) {
  c10::warn(c10::Warning(c10::UserWarning(), {at.function, at.file, at.line}, text(), false));
}

}  // namespace warpsmith::abi
