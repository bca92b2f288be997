#include "transport/handshake.hpp"

#include <sys/random.h>

#include <bit>

#include "base/fd.hpp"

namespace gangline {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

uint64_t keyed_hash(const Secret& key, std::span<const uint64_t> words) {
  uint64_t a = key[0] ^ 0x736f6d6570736575, b = key[1] ^ 0x646f72616e646f6d;
  uint64_t c = key[0] ^ 0x6c7967656e657261, d = key[1] ^ 0x7465646279746573;
  auto stir = [&](int rounds) {
    while (rounds--) {
      a += b, b = std::rotl(b, 13) ^ a, a = std::rotl(a, 32);
      c += d, d = std::rotl(d, 16) ^ c;
      a += d, d = std::rotl(d, 21) ^ a;
      c += b, b = std::rotl(b, 17) ^ c, c = std::rotl(c, 32);
    }
  };
  auto absorb = [&](uint64_t word) { d ^= word, stir(2), a ^= word; };
  for (uint64_t word : words) absorb(word);
  absorb(uint64_t{words.size_bytes()} << 56);
  c ^= 0xff;
  stir(4);
  return a ^ b ^ c ^ d;
}

uint64_t random_word() {
  uint64_t word;
  checked(getrandom(&word, sizeof word, 0), "getrandom");
  return word;
}

namespace {

uint64_t proof_of(const Hello& hello, const Secret& secret, uint64_t challenge) {
  return keyed_hash(secret,
                    std::array{challenge, hello.generation, hello.queue, uint64_t(hello.from),
                               uint64_t(hello.to), hello.stream, hello.nonce});
}

}  // namespace

Hello Hello::make(const Identity& self, uint64_t queue, int to, int stream, uint64_t challenge) {
  Hello hello{kMagic, self.generation, queue, self.rank, to, uint64_t(stream), random_word(), 0};
  hello.proof = proof_of(hello, self.secret, challenge);
  return hello;
}

bool Hello::is_for(const Identity& self, uint64_t challenge) const {
  return magic == kMagic && generation == self.generation && to == self.rank &&
         proof == proof_of(*this, self.secret, challenge);
}

std::string Hello::tls_key(const Secret& secret) const {
  return std::string(reinterpret_cast<const char*>(&secret), sizeof secret)
      .append(reinterpret_cast<const char*>(this), sizeof *this);
}

uint64_t Hello::answer(const Secret& secret, Answer answer) const {
  return keyed_hash(secret, std::array{proof, nonce, uint64_t(answer)});
}

}  // namespace gangline
