#include "member/beat_connection.hpp"

#include <algorithm>

namespace gangline {
namespace {

// What the coordinator sends, as in its protocol/messages.py. Anything else is only a keepalive.
constexpr std::string_view kAcknowledgement = "", kProbe = "?";

constexpr Seconds kShortestPause{0.25};  // between two dials
constexpr Seconds kUsualPause{1};        // if there is no connection, or it is too late to hurry
constexpr size_t kMostAttempts = 8;

}  // namespace

BeatConnection::BeatConnection(Route route, Seconds liveness)
    : route_(std::move(route)), liveness_(liveness) {}

bool BeatConnection::advance(Seconds passed) {
  silence_ += passed;
  until_dial_ -= passed;
  const bool probed = current_ && read();
  if (until_dial_ <= Seconds()) dial();
  return adopt_an_attempt() || probed;
}

bool BeatConnection::read() {
  bool probed = false;
  try {
    for (const std::string& message : current_->advance()) {
      probed |= message == kProbe;
      if (message != kAcknowledgement) continue;
      unacknowledged_ -= unacknowledged_ > 0;
      silence_ = {};
      until_dial_ = liveness_ / 2;
      attempts_.clear();
    }
  } catch (const std::runtime_error& error) {
    lose(error);
  }
  return probed;
}

void BeatConnection::lose(const std::exception& error) {
  trouble_ = error.what();
  current_.reset();
  unacknowledged_ = 0;
  until_dial_ = std::min(until_dial_, kShortestPause);
}

void BeatConnection::dial() {
  const Seconds left = liveness_ - silence_;
  until_dial_ =
      left > Seconds() ? std::max(left / 2, kShortestPause) : std::max(liveness_ / 2, kUsualPause);
  if (!current_ && !trouble_.empty()) until_dial_ = std::min(until_dial_, kUsualPause);
  if (attempts_.size() == kMostAttempts) attempts_.pop_front();
  try {
    attempts_.emplace_back(route_);
  } catch (const std::runtime_error& error) {
    trouble_ = error.what();
  }
}

// The other attempts are dropped. So heartbeats move only to connections that the coordinator has
// accepted later, and by that order it tells a late heartbeat from a new one.
bool BeatConnection::adopt_an_attempt() {
  for (auto attempt = attempts_.begin(); attempt != attempts_.end();) {
    try {
      attempt->advance();
    } catch (const std::runtime_error& error) {
      trouble_ = error.what();
      attempt = attempts_.erase(attempt);
      continue;
    }
    if (attempt->is_open()) {
      current_ = std::move(*attempt);
      attempts_.clear();
      unacknowledged_ = 0;
      return true;
    }
    ++attempt;
  }
  return false;
}

Seconds BeatConnection::awaited(std::vector<pollfd>& fds) const {
  if (current_) fds.push_back(current_->awaited());
  for (const WebSocket& attempt : attempts_) fds.push_back(attempt.awaited());
  return until_dial_;
}

void BeatConnection::send(std::string_view message) {
  if (!current_) return;
  try {
    ++unacknowledged_;
    current_->send(message);
  } catch (const std::runtime_error& error) {
    lose(error);
  }
}

}  // namespace gangline
