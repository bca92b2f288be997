#include "member/signature.hpp"

#include <algorithm>

namespace gangline {
namespace {

template <class Enum, size_t N>
std::string name_of(Enum value, const std::array<std::string_view, N>& names) {
  return std::string(size_t(value) < N ? names[size_t(value)] : "unknown");
}

}  // namespace

Signature::Signature(Kind what, Op how, int from, bool compressed)
    : kind(what), op(how), compress(compressed), root(from) {
  add_word(uint64_t(kind) | uint64_t(op) << 8 | uint64_t(compress) << 16 | uint64_t(root) << 32);
}

// For a given digest this is one-to-one in `word`, so calls that differ in one word always differ.
void Signature::add_word(uint64_t word) {
  digest = (digest ^ word) * 0x9e3779b97f4a7c15;
  digest ^= digest >> 29;
}

void Signature::add_array(Dtype type, std::span<const int64_t> lengths) {
  if (arrays++ == 0) {
    dtype = type;
    axes = lengths.size();
    for (size_t i = 0; i < std::min(lengths.size(), shape.size()); ++i) shape[i] = lengths[i];
  }
  add_word(uint64_t(type) | lengths.size() << 8);
  for (int64_t length : lengths) add_word(length);
}

void Signature::add_rows(Dtype type, std::span<const int64_t> row_shape) {
  add_array(type, row_shape);
  shape = {kAnyLength, shape[0], shape[1], shape[2]};
  ++axes;
}

std::string Signature::describe_arrays() const {
  if (arrays == 0) return "no arrays";
  std::string text = describe_array(dtype, {shape.data(), std::min<size_t>(axes, shape.size())});
  if (axes > shape.size()) text.insert(text.size() - 1, ",...");
  return arrays > 1 ? text + " and " + std::to_string(arrays - 1) + " more" : text;
}

std::string Signature::describe() const {
  if (kind == Kind::control) return "a barrier or an exchange";
  if (kind == Kind::sync) return "sync()";
  // Only the root of a scatter knows its arrays.
  if (kind == Kind::scatter) return "scatter(root=" + std::to_string(root) + ")";
  std::string text = name_of(kind, kKindNames) + "(" + describe_arrays();
  if (op != Op::sum) text += ", op=" + name_of(op, kOpNames);
  if (compress) text += ", compress=bf16";
  if (has_root(kind)) text += ", root=" + std::to_string(root);
  return text + ")";
}

std::string describe_array(Dtype dtype, std::span<const int64_t> shape) {
  std::string text = name_of(dtype, kDtypeNames) + "[";
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i) text += ",";
    text += shape[i] == Signature::kAnyLength ? "*" : std::to_string(shape[i]);
  }
  return text + "]";
}

}  // namespace gangline
