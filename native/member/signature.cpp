#include "member/signature.hpp"

#include <algorithm>

namespace gangline {
namespace {

// For a given digest this is one-to-one in `word`, so calls that differ in one word always differ.
void mix(uint64_t& digest, uint64_t word) {
  digest = (digest ^ word) * 0x9e3779b97f4a7c15;
  digest ^= digest >> 29;
}

template <class Enum, size_t N>
std::string name_of(Enum value, const std::array<std::string_view, N>& names) {
  return std::string(size_t(value) < N ? names[size_t(value)] : "unknown");
}

}  // namespace

Signature::Signature(Kind what, Op how, int from, bool compressed)
    : kind(what), op(how), compress(compressed), root(from) {
  mix(digest, uint64_t(kind) | uint64_t(op) << 8 | uint64_t(compress) << 16 | uint64_t(root) << 32);
}

void Signature::add_array(Dtype type, std::span<const int64_t> lengths) {
  if (arrays++ == 0) {
    dtype = type;
    axes = lengths.size();
    std::copy_n(lengths.begin(), std::min(lengths.size(), shape.size()), shape.begin());
  }
  mix(digest, uint64_t(type) | lengths.size() << 8);
  for (int64_t length : lengths) mix(digest, length);
}

std::string Signature::describe() const {
  if (kind == Kind::control) return "a barrier or an exchange";
  std::string text = name_of(kind, kKindNames) + "(";
  if (arrays == 0) {
    text += "no arrays";
  } else {
    text += name_of(dtype, kDtypeNames) + "[";
    for (size_t i = 0; i < std::min<size_t>(axes, shape.size()); ++i) {
      if (i) text += ",";
      text += shape[i] == kAnyLength ? "*" : std::to_string(shape[i]);
    }
    text += axes > shape.size() ? ",...]" : "]";
  }
  if (arrays > 1) text += " and " + std::to_string(arrays - 1) + " more";
  if (op != Op::sum) text += ", op=" + name_of(op, kOpNames);
  if (compress) text += ", compress=bf16";
  if (kind == Kind::broadcast) text += ", root=" + std::to_string(root);
  return text + ")";
}

}  // namespace gangline
