// Encodes the parts of the control protocol's `Beat` message, as msgpack.
#pragma once

#include "member/call_log.hpp"
#include "member/meter.hpp"

namespace gangline {

// The generation's id and the positions. Two beats whose first parts are equal show no progress.
std::string pack_positions(uint64_t generation, const std::vector<Position>&);

// A whole Beat. `trace` is null unless the job is traced.
std::string pack_beat(const std::string& positions, const Meter&, bool extra,
                      const TraceBuffer* trace);

}  // namespace gangline
