#include "member/generation.hpp"

namespace gangline {

void Generation::connect(std::vector<Peer> peers, int sharers) {
  std::lock_guard lock(mutex_);
  if (connected_) return;
  peers_ = std::move(peers);
  sharers_ = sharers;
  connected_ = true;
}

Communicator& Generation::lane(uint64_t id, std::vector<int> members) {
  note_caller();  // the thread that joined may yet make calls
  std::lock_guard lock(mutex_);
  if (!lanes_.contains(id))
    lanes_.emplace(id, std::make_unique<Communicator>(*this, id, std::move(members)));
  return *lanes_.at(id);
}

void Generation::deliver(uint64_t lane, int from, std::unique_ptr<Link> link) {
  std::lock_guard lock(mutex_);
  unclaimed_.try_emplace({lane, from}, std::move(link));
  if (auto found = lanes_.find(lane); found != lanes_.end()) found->second->wake();
}

std::unique_ptr<Link> Generation::claim(uint64_t lane, int from) {
  std::lock_guard lock(mutex_);
  auto found = unclaimed_.extract({lane, from});
  return found ? std::move(found.mapped()) : nullptr;
}

std::vector<Communicator*> Generation::all_lanes() {
  std::lock_guard lock(mutex_);
  std::vector<Communicator*> lanes;
  for (auto& [id, lane] : lanes_) lanes.push_back(lane.get());
  return lanes;
}

void Generation::end() {
  ended = true;
  for (Communicator* lane : all_lanes()) lane->wake();
}

void Generation::close() {
  end();
  for (Communicator* lane : all_lanes()) lane->close();
  std::lock_guard lock(mutex_);
  unclaimed_.clear();
}

std::vector<Position> Generation::positions() {
  std::vector<Position> positions;
  for (Communicator* lane : all_lanes()) {
    positions.push_back(lane->position());
    positions.back().blocking &= !many_callers_;
  }
  return positions;
}

void Generation::note_caller() {
  const auto self = std::this_thread::get_id();
  if (caller_.load() == self) return;
  if (caller_.exchange(self) != std::thread::id()) many_callers_ = true;
}

}  // namespace gangline
