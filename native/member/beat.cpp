#include "member/beat.hpp"

namespace gangline {
namespace {

// As much of msgpack as a Beat needs.
struct Packer {
  std::string out;

  void head(char tag, uint64_t value, int bytes) {
    out += tag;
    while (bytes--) out += static_cast<char>(value >> 8 * bytes);
  }
  void array(size_t size) { head('\xdd', size, 4); }
  void number(uint64_t value) { head('\xcf', value, 8); }
  void time(Clock::duration value) { number(value / std::chrono::microseconds(1)); }
  void nil() { out += '\xc0'; }
  void flag(bool value) { out += value ? '\xc3' : '\xc2'; }
  void text(std::string_view value) {
    head('\xda', value.size(), 2);
    out += value;
  }
};

void pack_totals(Packer& packer, const Meter& meter) {
  packer.array(6);
  packer.time(meter.elapsed);
  packer.time(meter.totals.in_calls);
  packer.time(meter.totals.waiting);
  packer.number(meter.totals.calls);
  packer.number(meter.totals.sent);
  packer.array(meter.links.size());
  for (const auto& [peer, carried] : meter.links) {
    packer.array(3);
    packer.number(peer);
    packer.number(carried.bytes);
    packer.time(carried.busy);
  }
}

void pack_trace(Packer& packer, const TraceBuffer& trace) {
  packer.array(3);
  packer.array(trace.records.size());
  for (const CallRecord& record : trace.records) {
    packer.array(9);
    packer.number(record.queue);
    packer.number(record.signature.call);
    packer.text(record.describe());
    packer.text(record.site ? std::string_view(*record.site) : "");
    packer.time(record.began.time_since_epoch());
    packer.time(record.ended.time_since_epoch());
    packer.time(record.silence.from.time_since_epoch());
    packer.time(record.silence.length);
    packer.flag(record.failed);
  }
  packer.number(trace.dropped);
  packer.time(Clock::now().time_since_epoch());  // read last, so that it is close to the sending
}

}  // namespace

std::string pack_positions(uint64_t generation, const std::vector<Position>& positions) {
  constexpr const char* kStates[] = {"done", "running", "device"};
  Packer packer;
  packer.number(generation);
  packer.array(positions.size());
  for (const Position& position : positions) {
    packer.array(9);
    packer.number(position.queue);
    packer.number(position.call);
    packer.number(position.digest);
    packer.text(position.description);
    packer.text(kStates[size_t(position.state)]);
    packer.flag(position.blocking);
    // The coordinator times a barrier itself. Leaving the time out keeps the beats of a member that
    // waits in one alike, so that fewer need to be sent.
    packer.number(position.digest ? position.elapsed.count() * 1000 : 0);
    packer.array(position.flows.size());
    for (const auto& flow : position.flows) {
      packer.array(4);
      for (uint64_t value : {uint64_t(flow.peer), flow.sent, flow.received, uint64_t(flow.wants)}) {
        packer.number(value);
      }
    }
    packer.flag(position.messages);
  }
  return packer.out;
}

std::string pack_beat(const std::string& positions, const Meter& meter, bool extra,
                      const TraceBuffer* trace) {
  Packer packer;
  packer.array(5);
  packer.out += positions;
  pack_totals(packer, meter);
  packer.flag(extra);
  trace ? pack_trace(packer, *trace) : packer.nil();
  return packer.out;
}

}  // namespace gangline
