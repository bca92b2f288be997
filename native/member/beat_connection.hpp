// The connection that carries heartbeats, which is replaced when it stops answering.
//
// TCP doubles its pause after each loss, so after an outage of 7 s it may stay quiet until 12 s.
// And a forwarder that has forgotten a connection never answers on it again. Each heartbeat
// replaces the one before, so nothing is lost by going on over a new connection. The first is
// dialled when half of `liveness` has passed with no acknowledgement, and each further one after
// half of what is then left. So a coordinator that only pauses sees few of them, and one gets
// through in time unless the outage lasts nearly all of `liveness`.
//
// One thread at a time uses this class. No method blocks or throws.
#pragma once

#include <list>

#include "transport/websocket.hpp"

namespace gangline {

class BeatConnection {
 public:
  BeatConnection(Route, Seconds liveness);

  // Does what can be done now. `passed` is for how long this process has run since the last call.
  // Returns true if the coordinator should get a heartbeat at once.
  bool advance(Seconds passed);

  // Adds what to poll before the next `advance`, and returns the longest that this may take.
  Seconds awaited(std::vector<pollfd>&) const;

  bool can_send() const { return current_ && current_->is_idle(); }
  void send(std::string_view message);  // it is dropped if there is no connection

  bool is_open() const { return current_.has_value(); }
  bool is_acknowledged() const { return unacknowledged_ == 0; }
  Seconds silence() const { return silence_; }             // since the last acknowledgement
  const std::string& trouble() const { return trouble_; }  // why a connection has last failed

 private:
  bool read();
  void dial();
  bool adopt_an_attempt();
  void lose(const std::exception&);

  const Route route_;
  const Seconds liveness_;
  std::optional<WebSocket> current_;
  std::list<WebSocket> attempts_;  // oldest first
  size_t unacknowledged_ = 0;      // messages on the current connection
  Seconds silence_{}, until_dial_{};
  std::string trouble_;
};

}  // namespace gangline
