#include "transport/tls.hpp"

#include <poll.h>

#include <algorithm>
#include <cstring>
#include <system_error>

namespace gangline {
namespace {

constexpr size_t kRecord = 16 * KiB;  // the most that one record holds

// How much is encrypted for one system call. A buffer has room for the records' overhead too.
constexpr size_t kBatch = 128 * KiB, kBuffer = kBatch + 4 * KiB;

// Parts that are this small together are copied into one record.
constexpr size_t kJoined = 4 * KiB;

// AES-GCM is safe for about 2^24 records under one key, and OpenSSL leaves it to us to change keys.
constexpr size_t kRecordsPerKey = 1 << 14;

[[noreturn]] void fail(const std::string& why) {
  throw std::system_error(EPROTO, std::generic_category(), "TLS failed (" + why + ")");
}

[[noreturn]] void fail_as_openssl_says() {
  const openssl::Library& ssl = openssl::library();
  const char* reason = ssl.ERR_reason_error_string(ssl.ERR_get_error());
  ssl.ERR_clear_error();  // Python's ssl module may share this thread's queue of errors
  fail(reason ? reason : "no reason given");
}

openssl::Context* new_context(int least_version) {
  const openssl::Library& ssl = openssl::library();
  openssl::Context* context = ssl.SSL_CTX_new(ssl.TLS_method());
  if (!context || !ssl.SSL_CTX_ctrl(context, openssl::kSetLeastVersion, least_version, nullptr)) {
    fail_as_openssl_says();
  }
  return context;
}

// A proxy in front of the coordinator may have only TLS 1.2.
openssl::Context* certificate_context() {
  static openssl::Context* const context = new_context(openssl::kTls12);
  return context;
}

size_t size_of(IoVectors parts) {
  size_t size = 0;
  for (const iovec& part : parts) size += part.iov_len;
  return size;
}

Buffer buffer_in(const iovec& part) {
  return {static_cast<std::byte*>(part.iov_base), part.iov_len};
}

}  // namespace

openssl::Context* Tls::key_context() {
  static constexpr auto give_key = [](openssl::Session* session, const char* /*identity*/,
                                      unsigned char* key, unsigned room) -> unsigned {
    const auto* self = static_cast<Tls*>(openssl::library().SSL_get_ex_data(session, 0));
    return self->key_.size() <= room ? self->key_.copy(reinterpret_cast<char*>(key), room) : 0;
  };
  static openssl::Context* const context = [] {
    const openssl::Library& ssl = openssl::library();
    openssl::Context* made = new_context(openssl::kTls13);
    // These callbacks give a key for SHA-256, and this is the fastest suite that has that hash.
    if (!ssl.SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256")) fail_as_openssl_says();
    ssl.SSL_CTX_set_psk_server_callback(made, give_key);
    ssl.SSL_CTX_set_psk_client_callback(
        made, [](openssl::Session* session, const char*, char* identity, unsigned identity_room,
                 unsigned char* key, unsigned room) {
          std::strncpy(identity, "gangline", identity_room);
          return give_key(session, identity, key, room);
        });
    // A ticket would lie unread at a member that only sends, and its close would then be a reset.
    ssl.SSL_CTX_set_num_tickets(made, 0);
    return made;
  }();
  return context;
}

void Tls::require() { key_context(), certificate_context(); }

Tls::Tls(openssl::Context* context, bool dialled)
    : session_(ssl_.SSL_new(context), ssl_.SSL_free), wire_(nullptr, ssl_.BIO_free) {
  openssl::Bio *inner, *wire;
  if (!session_ || !ssl_.BIO_new_bio_pair(&inner, kBuffer, &wire, kBuffer)) fail_as_openssl_says();
  wire_.reset(wire);
  ssl_.SSL_set_bio(session_.get(), inner, inner);
  ssl_.SSL_set_ex_data(session_.get(), 0, this);
  (dialled ? ssl_.SSL_set_connect_state : ssl_.SSL_set_accept_state)(session_.get());
}

std::unique_ptr<Tls> Tls::with_key(std::string key, bool dialled) {
  std::unique_ptr<Tls> tls(new Tls(key_context(), dialled));
  tls->key_ = std::move(key);
  return tls;
}

std::unique_ptr<Tls> Tls::with_certificate(std::string certificate, const std::string& name) {
  std::unique_ptr<Tls> tls(new Tls(certificate_context(), true));
  tls->certificate_ = std::move(certificate);
  if (!name.empty()) {
    tls->ssl_.SSL_ctrl(tls->session_.get(), openssl::kSetServerName, 0,
                       const_cast<char*>(name.c_str()));
  }
  return tls;
}

short Tls::shake_hands(const Fd& fd) {
  while (flush(fd)) {
    if (established_) return 0;
    ssl_.ERR_clear_error();
    if (const int result = ssl_.SSL_do_handshake(session_.get()); result == 1) {
      check_peer();
      established_ = true;
    } else {
      expect_want_read(result);
      if (!flush(fd)) break;
      if (!fill(fd)) return POLLIN;
    }
  }
  return POLLOUT;
}

// OpenSSL would also finish a handshake with a server that ignores our key, or that shows any
// certificate for which it has the private key.
void Tls::check_peer() const {
  if (!key_.empty()) {
    if (!ssl_.SSL_session_reused(session_.get())) fail("the peer lacks the generation's secret");
    return;
  }
  const auto* shown = static_cast<const openssl::Certificate*>(
      ssl_.OPENSSL_sk_value(ssl_.SSL_get_peer_cert_chain(session_.get()), 0));
  std::string encoded(shown ? std::max(0, ssl_.i2d_X509(shown, nullptr)) : 0, '\0');
  auto* end = reinterpret_cast<unsigned char*>(encoded.data());
  if (encoded.empty() || ssl_.i2d_X509(shown, &end) <= 0 || encoded != certificate_) {
    fail("the server shows another certificate than on the control connection");
  }
}

size_t Tls::send(const Fd& fd, IoVectors parts) {
  // Bytes count only once they are with the kernel, since the caller may never come back after
  // that.
  if (!encrypted_ && flush(fd)) encrypted_ = encrypt(parts);
  if (!flush(fd)) return 0;
  const size_t counted = std::min(encrypted_, size_of(parts));
  encrypted_ -= counted;
  return counted;
}

size_t Tls::encrypt(IoVectors parts) {
  if (!key_.empty() && records_ >= kRecordsPerKey) {
    if (!ssl_.SSL_key_update(session_.get(), openssl::kUpdateOwnKey)) fail_as_openssl_says();
    records_ = 0;
  }
  size_t size = 0;
  if (size_of(parts) <= kJoined) {
    std::byte joined[kJoined];
    for (const iovec& part : parts) {
      std::ranges::copy(buffer_in(part), joined + size);
      size += part.iov_len;
    }
    write({joined, size});
    return size;
  }
  for (const iovec& part : parts) {
    // A header must not push the last bytes of a body that has a round size into the next batch.
    const Bytes taken = buffer_in(part).first(std::min(part.iov_len, kBatch + KiB - size));
    const size_t length =
        taken.size() < part.iov_len ? taken.size() / kRecord * kRecord : taken.size();
    write(taken.first(length));
    size += length;
    if (length < part.iov_len) break;
  }
  return size;
}

void Tls::write(Bytes bytes) {
  if (bytes.empty()) return;
  ssl_.ERR_clear_error();
  if (ssl_.SSL_write(session_.get(), bytes.data(), bytes.size()) != int(bytes.size())) {
    fail_as_openssl_says();
  }
  records_ += (bytes.size() + kRecord - 1) / kRecord;
}

size_t Tls::receive(const Fd& fd, IoVectors parts) {
  if (failure_) std::rethrow_exception(failure_);
  size_t size = 0;
  try {
    for (const iovec& part : parts) {
      for (Buffer rest = buffer_in(part); !rest.empty();) {
        // A waiting call comes here again and again, and should not pay for OpenSSL each time.
        if (!has_unread() && (size >= kBatch || !fill(fd))) return size;
        ssl_.ERR_clear_error();
        const int result =
            ssl_.SSL_read(session_.get(), rest.data(), std::min(rest.size(), kRecord));
        if (result <= 0) expect_want_read(result);
        size += std::max(result, 0);
        rest = rest.subspan(std::max(result, 0));
      }
    }
  } catch (const std::system_error&) {
    failure_ = std::current_exception();
    if (size == 0) throw;
  }
  return size;
}

// OpenSSL takes no more from the buffer than the record that it is reading. So when both of these
// are empty, it has at most a part of a record, and needs the kernel.
bool Tls::has_unread() const {
  return failure_ || ssl_.SSL_pending(session_.get()) > 0 ||
         ssl_.BIO_ctrl_wpending(wire_.get()) > 0;
}

void Tls::expect_want_read(int result) const {
  const int error = ssl_.SSL_get_error(session_.get(), result);
  if (error == openssl::kZeroReturn) throw std::system_error(ECONNRESET, std::generic_category());
  if (error != openssl::kWantRead) fail_as_openssl_says();
}

// Gives the kernel the records that wait, and returns whether it has taken them all.
bool Tls::flush(const Fd& fd) {
  char* start;
  for (int size; (size = ssl_.BIO_nread0(wire_.get(), &start)) > 0;) {
    const size_t sent = send_clear(fd, std::array{iovec{start, size_t(size)}});
    if (sent) ssl_.BIO_nread(wire_.get(), &start, sent);
    if (sent < size_t(size)) return false;
  }
  return true;
}

// Takes what has arrived, and returns whether there was anything. The buffer must be empty.
bool Tls::fill(const Fd& fd) {
  char* start;
  const int room = ssl_.BIO_nwrite0(wire_.get(), &start);
  if (room <= 0) fail_as_openssl_says();
  const size_t size = receive_clear(fd, std::array{iovec{start, size_t(room)}});
  if (size) ssl_.BIO_nwrite(wire_.get(), &start, size);
  return size > 0;
}

}  // namespace gangline
