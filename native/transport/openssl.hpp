// The part of OpenSSL that the engine uses. It is loaded when TLS is first needed, so a build needs
// no headers, and a job without TLS no library. All of this is the same from version 1.1.1 on.
#pragma once

#include <cstddef>

namespace gangline::openssl {

struct Bio;
struct Certificate;
struct Context;
struct Method;
struct Session;  // OpenSSL's SSL
struct Stack;

inline constexpr int kWantRead = 2, kZeroReturn = 6;               // from SSL_get_error
inline constexpr int kSetServerName = 55, kSetLeastVersion = 123;  // for SSL_ctrl
inline constexpr int kTls12 = 0x0303, kTls13 = 0x0304;
inline constexpr int kUpdateOwnKey = 0;  // SSL_KEY_UPDATE_NOT_REQUESTED

using ClientKeyCallback = unsigned (*)(Session*, const char* hint, char* identity,
                                       unsigned identity_room, unsigned char* key, unsigned room);
using ServerKeyCallback = unsigned (*)(Session*, const char* identity, unsigned char* key,
                                       unsigned room);

// Throws std::runtime_error if the library or the function is missing.
void* find(const char* name);

#define GANGLINE_OPENSSL(result, name, ...) \
  result (*const name)(__VA_ARGS__) = reinterpret_cast<result (*)(__VA_ARGS__)>(find(#name))

struct Library {
  GANGLINE_OPENSSL(const Method*, TLS_method);
  GANGLINE_OPENSSL(Context*, SSL_CTX_new, const Method*);
  GANGLINE_OPENSSL(long, SSL_CTX_ctrl, Context*, int, long, void*);
  GANGLINE_OPENSSL(int, SSL_CTX_set_ciphersuites, Context*, const char*);
  GANGLINE_OPENSSL(int, SSL_CTX_set_num_tickets, Context*, size_t);
  GANGLINE_OPENSSL(void, SSL_CTX_set_psk_client_callback, Context*, ClientKeyCallback);
  GANGLINE_OPENSSL(void, SSL_CTX_set_psk_server_callback, Context*, ServerKeyCallback);

  GANGLINE_OPENSSL(Session*, SSL_new, Context*);
  GANGLINE_OPENSSL(void, SSL_free, Session*);
  GANGLINE_OPENSSL(long, SSL_ctrl, Session*, int, long, void*);
  GANGLINE_OPENSSL(void, SSL_set_bio, Session*, Bio*, Bio*);
  GANGLINE_OPENSSL(int, SSL_set_ex_data, Session*, int, void*);
  GANGLINE_OPENSSL(void*, SSL_get_ex_data, const Session*, int);
  GANGLINE_OPENSSL(void, SSL_set_connect_state, Session*);
  GANGLINE_OPENSSL(void, SSL_set_accept_state, Session*);
  GANGLINE_OPENSSL(int, SSL_do_handshake, Session*);
  GANGLINE_OPENSSL(int, SSL_session_reused, const Session*);
  GANGLINE_OPENSSL(Stack*, SSL_get_peer_cert_chain, const Session*);
  GANGLINE_OPENSSL(int, SSL_read, Session*, void*, int);
  GANGLINE_OPENSSL(int, SSL_write, Session*, const void*, int);
  GANGLINE_OPENSSL(int, SSL_pending, const Session*);
  GANGLINE_OPENSSL(int, SSL_key_update, Session*, int);
  GANGLINE_OPENSSL(int, SSL_get_error, const Session*, int);

  GANGLINE_OPENSSL(int, BIO_new_bio_pair, Bio**, size_t, Bio**, size_t);
  GANGLINE_OPENSSL(int, BIO_free, Bio*);
  GANGLINE_OPENSSL(size_t, BIO_ctrl_wpending, Bio*);
  GANGLINE_OPENSSL(int, BIO_nread0, Bio*, char**);
  GANGLINE_OPENSSL(int, BIO_nread, Bio*, char**, int);
  GANGLINE_OPENSSL(int, BIO_nwrite0, Bio*, char**);
  GANGLINE_OPENSSL(int, BIO_nwrite, Bio*, char**, int);

  GANGLINE_OPENSSL(void*, OPENSSL_sk_value, const Stack*, int);
  GANGLINE_OPENSSL(int, i2d_X509, const Certificate*, unsigned char**);
  GANGLINE_OPENSSL(void, ERR_clear_error);
  GANGLINE_OPENSSL(unsigned long, ERR_get_error);
  GANGLINE_OPENSSL(const char*, ERR_reason_error_string, unsigned long);
};

#undef GANGLINE_OPENSSL

const Library& library();

}  // namespace gangline::openssl
