#include "transport/websocket.hpp"

#include <netinet/tcp.h>

#include "transport/tls.hpp"

namespace gangline {
namespace {

// The first bytes of frames that are whole messages.
constexpr uint8_t kBinary = 0x82, kClose = 0x88, kPing = 0x89, kPong = 0x8a;

// A length in a frame's second byte, beyond which it takes 2 or 8 more bytes.
constexpr size_t kShort = 125;

constexpr size_t kLongestAnswer = 64 * KiB;  // to the upgrade

}  // namespace

WebSocket::WebSocket(const Route& route) : unsent_(route.request) {
  const Addresses address = resolve(route.address, route.port);
  socket_ = Socket(start_connecting(address->ai_addr, address->ai_addrlen));
  set_tcp_option(socket_.fd(), TCP_NODELAY);
  if (!route.certificate.empty()) {
    socket_.encrypt(Tls::with_certificate(route.certificate, route.name));
  }
}

pollfd WebSocket::awaited() const {
  const short events = handshake_awaits_ ? handshake_awaits_ : POLLIN | (is_idle() ? 0 : POLLOUT);
  return {socket_.fd().get(), events, 0};
}

std::vector<std::string> WebSocket::advance() {
  std::vector<std::string> messages;
  if (handshake_awaits_ && (handshake_awaits_ = socket_.shake_hands())) return messages;
  flush();
  do {
    char arrived[4 * KiB];
    unread_.append(arrived, socket_.receive(std::array{iovec{arrived, sizeof arrived}}));
    if (!open_) take_answer();
    while (open_ && take_frame(messages)) continue;
  } while (socket_.has_unread());
  return messages;
}

void WebSocket::take_answer() {
  const size_t end = unread_.find("\r\n\r\n");
  if (end == std::string::npos && unread_.size() < kLongestAnswer) return;
  if (end == std::string::npos || !unread_.starts_with("HTTP/1.1 101")) {
    throw std::runtime_error("the answer was " +
                             unread_.substr(0, std::min<size_t>(unread_.find('\r'), 80)));
  }
  unread_.erase(0, end + 4);
  open_ = true;
}

bool WebSocket::take_frame(std::vector<std::string>& messages) {
  if (unread_.size() < 2) return false;
  const uint8_t kind = unread_[0], size = unread_[1];
  // The coordinator's messages on this connection have a byte at most, so none is ever fragmented.
  if (size > kShort || (kind != kBinary && kind != kPing && kind != kPong)) {
    throw std::runtime_error(kind == kClose ? "it was closed" : "a frame was malformed");
  }
  if (unread_.size() < 2u + size) return false;
  std::string payload = unread_.substr(2, size);
  unread_.erase(0, 2 + size);
  if (kind == kPing) send_frame(kPong, payload);
  if (kind == kBinary) messages.push_back(std::move(payload));
  return true;
}

void WebSocket::send(std::string_view message) { send_frame(kBinary, message); }

// A client must mask its frames, so that a web page cannot choose the bytes that a proxy sees. No
// page is involved here, so the mask is zero, which leaves the bytes as they are.
void WebSocket::send_frame(uint8_t kind, std::string_view payload) {
  const size_t size = payload.size();
  int length_bytes = size <= kShort ? 0 : size < 65536 ? 2 : 8;
  unsent_ += char(kind);
  unsent_ += char(0x80 | (length_bytes == 0 ? size : length_bytes == 2 ? 126 : 127));
  while (length_bytes--) unsent_ += char(size >> 8 * length_bytes);
  unsent_.append(4, '\0').append(payload);
  flush();
}

void WebSocket::flush() {
  while (!unsent_.empty()) {
    const size_t sent = socket_.send(std::array{iovec{unsent_.data(), unsent_.size()}});
    if (sent == 0) return;
    unsent_.erase(0, sent);
  }
}

}  // namespace gangline
