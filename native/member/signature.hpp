// What a call is. It goes ahead of the call's first bytes on every link, and must equal the
// receiver's own to the byte.
#pragma once

#include <array>

#include "reduce/reducer.hpp"

namespace gangline {

// `control` is a call that goes through the coordinator, and `message` a send or its recv.
enum class Kind : uint8_t {
  control,
  all_reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  message
};

inline constexpr std::array<std::string_view, 7> kKindNames{
    "control",        "all_reduce", "broadcast", "all_gather",
    "reduce_scatter", "all_to_all", "send/recv"};

struct Signature {
  static constexpr int64_t kAnyLength = -1;  // an axis on which members may differ

  Signature() = default;
  Signature(Kind, Op = Op::sum, int root = 0, bool compress = false);

  void add_array(Dtype, std::span<const int64_t> shape);

  // Safe on any bytes, since it also describes what came from the network.
  std::string describe() const;

  bool operator==(const Signature&) const = default;

  uint64_t call = 0;
  uint64_t digest = 0;  // of everything but `call`, with every axis of every array; 0 for `control`
  // The rest is enough to say what the call was. The dtype and the shape are the first array's.
  Kind kind = Kind::control;
  Op op = Op::sum;
  Dtype dtype = Dtype::b8;
  uint8_t compress = 0;
  int32_t root = 0;
  uint32_t arrays = 0;
  uint32_t axes = 0;
  std::array<int64_t, 4> shape{};
};
static_assert(sizeof(Signature) == 64);

}  // namespace gangline
