// How a link opens. Each side proves that it knows the generation's secret, without sending it.
//
//   acceptor -> dialler   a random challenge
//   dialler -> acceptor   Hello; on a Unix socket, a shared segment comes with it
//   both                  a TLS handshake, if the generation is encrypted and there is no segment
//   acceptor -> dialler   its Answer, hashed with the secret as its own proof
#pragma once

#include <array>

#include "base/basics.hpp"

namespace gangline {

using Secret = std::array<uint64_t, 2>;

// A member's place in a generation.
struct Identity {
  uint64_t generation;
  Secret secret;
  int rank;
  bool encrypted = false;  // its TCP links speak TLS
};

enum class Answer : uint8_t {
  accepted,
  crossed,    // the two members have another link for this queue, or the acceptor is opening one
  closed,     // the acceptor has closed the subgroup
  exhausted,  // the acceptor has no file descriptor to spare
};

struct Hello {
  static constexpr std::array<char, 8> kMagic{'g', 'a', 'n', 'g', 'l', 'i', 'n', 4};

  std::array<char, 8> magic = kMagic;  // ends with the version of the data protocol
  uint64_t generation, queue;          // the ids of what the link is for
  int32_t from, to;
  uint64_t stream;  // 0 opens a link, and any other number adds a TCP connection to one
  uint64_t nonce, proof;

  static Hello make(const Identity& self, uint64_t queue, int to, int stream, uint64_t challenge);
  bool is_for(const Identity& self, uint64_t challenge) const;
  uint64_t answer(const Secret&, Answer) const;

  // The key for TLS differs for each Hello. So nobody on the way can swap two connections, and have
  // one member's bytes pass for another's.
  std::string tls_key(const Secret&) const;
};
static_assert(sizeof(Hello) == 56);

uint64_t random_word();

// SipHash-2-4 of little-endian words.
uint64_t keyed_hash(const Secret&, std::span<const uint64_t> words);

}  // namespace gangline
