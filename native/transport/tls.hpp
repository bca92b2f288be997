// One end of a TLS connection, for a Socket. OpenSSL does all of the cryptography.
//
// OpenSSL never sees the descriptor. It reads and writes records in two buffers, which this class
// moves to and from the kernel. So one system call carries many records, and none raises SIGPIPE.
#pragma once

#include <exception>

#include "transport/openssl.hpp"
#include "transport/socket.hpp"

namespace gangline {

class Tls {
 public:
  // Loads OpenSSL, or throws std::runtime_error with advice.
  static void require();

  // TLS 1.3 between two ends that both know `key`, with no certificates.
  static std::unique_ptr<Tls> with_key(std::string key, bool dialled);

  // A client of the server `name`, which must show exactly this certificate, given in DER. `name`
  // is empty for a server that is known by its address.
  static std::unique_ptr<Tls> with_certificate(std::string certificate, const std::string& name);

  // As in Socket.
  short shake_hands(const Fd&);
  size_t send(const Fd&, IoVectors);
  size_t receive(const Fd&, IoVectors);
  bool is_sending() const { return encrypted_ > 0; }
  bool has_unread() const;

 private:
  Tls(openssl::Context*, bool dialled);

  static openssl::Context* key_context();
  void check_peer() const;
  size_t encrypt(IoVectors);
  void write(Bytes);
  void expect_want_read(int result) const;
  bool flush(const Fd&);
  bool fill(const Fd&);

  const openssl::Library& ssl_ = openssl::library();
  std::unique_ptr<openssl::Session, void (*)(openssl::Session*)> session_;
  std::unique_ptr<openssl::Bio, int (*)(openssl::Bio*)> wire_;  // our side of the two buffers
  std::string key_, certificate_;                               // one of them is empty
  bool established_ = false;
  size_t encrypted_ = 0;        // bytes that `send` has taken, and has yet to count
  size_t records_ = 0;          // that have been sent under the current key
  std::exception_ptr failure_;  // waits until the good bytes before it have been received
};

}  // namespace gangline
