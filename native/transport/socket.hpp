// A non-blocking stream socket, which may speak TLS.
#pragma once

#include <netdb.h>
#include <sys/uio.h>

#include "base/basics.hpp"
#include "base/fd.hpp"

namespace gangline {

class Tls;

using IoVectors = std::span<const iovec>;

inline iovec part_of(Bytes bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

// No method blocks. They throw std::system_error when the connection is broken or has closed.
class Socket {
 public:
  Socket();
  explicit Socket(Fd);
  Socket(Socket&&) noexcept;
  Socket& operator=(Socket&&) noexcept;
  ~Socket();

  const Fd& fd() const { return fd_; }
  explicit operator bool() const { return bool(fd_); }
  Fd release() && { return std::move(fd_); }

  // From now on, all bytes go through `tls`. Call `shake_hands` until it is done.
  void encrypt(std::unique_ptr<Tls> tls);
  bool is_encrypted() const { return tls_ != nullptr; }

  // Returns the events to poll for before the next call, or 0 once the socket can be used.
  short shake_hands();

  // Both return how many bytes they have moved. Those that `send` counts are with the kernel. While
  // `is_sending`, it has encrypted some more, so the next call must begin with the same bytes.
  size_t send(IoVectors);
  size_t receive(IoVectors);
  bool is_sending() const;

  // Whether `receive` has something to give that poll() would not show.
  bool has_unread() const;

 private:
  Fd fd_;
  std::unique_ptr<Tls> tls_;
};

// The system calls beneath a Socket.
size_t send_clear(const Fd&, IoVectors);
size_t receive_clear(const Fd&, IoVectors);

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;  // a list, by `ai_next`

Addresses resolve(const std::string& host, int port);
Fd start_connecting(const sockaddr*, socklen_t size);
void set_tcp_option(const Fd&, int option, int value = 1);

}  // namespace gangline
