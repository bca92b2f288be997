// The client's end of a WebSocket (RFC 6455), for binary messages.
//
// The heartbeat needs one that works without Python. It is a real WebSocket because proxies pass
// those, and some of them read the frames, and send pings of their own.
#pragma once

#include <poll.h>

#include "transport/socket.hpp"

namespace gangline {

// How to reach a server.
struct Route {
  std::string address;  // numeric, so that dialling never waits for a name server
  int port;
  std::string request;      // the whole HTTP request for the upgrade
  std::string certificate;  // that the server must show, in DER; empty for no TLS
  std::string name;         // of the server, for TLS; may be empty
};

// No method blocks. They throw std::runtime_error once the connection is of no more use.
class WebSocket {
 public:
  explicit WebSocket(const Route&);  // starts to connect

  // Does what can be done now, and returns the messages that have arrived.
  std::vector<std::string> advance();
  pollfd awaited() const;  // after which to call `advance` again

  bool is_open() const { return open_; }
  bool is_idle() const { return unsent_.empty(); }

  // Needs `is_open`. What the kernel does not take at once is left to `advance`.
  void send(std::string_view message);

 private:
  void send_frame(uint8_t kind, std::string_view payload);
  void flush();
  void take_answer();
  bool take_frame(std::vector<std::string>& messages);

  Socket socket_;
  short handshake_awaits_ = POLLOUT;  // 0 once TLS is set up, or if there is none
  bool open_ = false;
  std::string unsent_, unread_;
};

}  // namespace gangline
