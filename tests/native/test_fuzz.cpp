// Seeded fuzzing of the two things that the engine parses: a Hello and a call's signature.
#include <unistd.h>

#include <cstring>
#include <random>

#include "harness.hpp"

namespace gangline {
namespace {

// Changes at least one byte.
template <class T>
T mutated(const T& original, std::mt19937& random) {
  T copy = original;
  while (std::memcmp(&copy, &original, sizeof copy) == 0) {
    for (int edits = 1 << random() % 7; edits > 0; --edits) {
      buffer_of(copy)[random() % sizeof copy] ^=
          std::byte(random() % 2 ? 1 << random() % 8 : random());
    }
  }
  return copy;
}

// Sends what `edit` makes of a good Hello. Returns whether the acceptor let it in.
template <class Edit>
bool is_admitted(const Peer& peer, Edit edit) {
  const Fd fd(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = loopback(peer.port);
  checked(connect(fd.get(), (const sockaddr*)&address, sizeof address), "connect");
  uint64_t word;
  EXPECT(recv(fd.get(), &word, sizeof word, MSG_WAITALL) == sizeof word);
  const auto [hello, size] = edit(Hello::make({kGeneration, kSecret, 0}, 9, 1, word));
  send(fd.get(), &hello, size, MSG_NOSIGNAL);
  if (size < sizeof hello) shutdown(fd.get(), SHUT_WR);
  return recv(fd.get(), &word, sizeof word, MSG_WAITALL) > 0;
}

// Hands out its bytes a few at a time.
struct Trickle : Link {
  Trickle(Bytes bytes, std::mt19937& generator) : rest(bytes), random(generator) {}

  size_t receive(Buffer head, Buffer body) override {
    const Buffer into = head.empty() ? body : head;
    const size_t size = std::min<size_t>({into.size(), rest.size(), random() % 80});
    std::ranges::copy(rest.first(size), into.data());
    rest = rest.subspan(size);
    return size;
  }
  size_t send(Bytes, Bytes) override { return 0; }
  Bytes peek(size_t) override { return {}; }
  void consume(size_t) override {}
  bool before_sleep(uint8_t, pollfd&) override { return false; }

  Bytes rest;
  std::mt19937& random;
};

}  // namespace

TEST(no_altered_hello_gets_in_or_disturbs_the_members) {
  Gang gang("ab");
  std::mt19937 random(1);
  EXPECT(is_admitted(gang.peers[1], [](Hello hello) { return std::pair(hello, sizeof hello); }));
  for (int round = 0; round < 5000; ++round) {
    EXPECT(!is_admitted(gang.peers[1], [&](Hello hello) {
      return round % 4 ? std::pair(mutated(hello, random), sizeof hello)
                       : std::pair(hello, random() % sizeof hello);
    }));
  }
  gang.each([](Communicator& lane) { sum_ones(lane, 10); });
}

TEST(no_altered_signature_is_confirmed) {
  std::mt19937 random(2);
  Traffic traffic{0, signature_of(1000), false, {}};
  traffic.signature.call = 7;
  for (int round = 0; round < 100'000; ++round) {
    const bool honest = round % 10 == 0;
    const Signature theirs = honest ? traffic.signature : mutated(traffic.signature, random);
    Channel channel(traffic, 1);
    channel.link = std::make_unique<Trickle>(bytes_of(theirs), random);
    try {
      while (!channel.confirmed()) channel.receive({});
      EXPECT(honest);
    } catch (const Fault& fault) {
      EXPECT(!honest && fault.kind == Fault::Kind::mismatch);
      EXPECT(std::ranges::all_of(std::string_view(fault.what()),
                                 [](char c) { return c >= ' ' && c <= '~'; }));
    }
    traffic.blocked.clear();
  }
}

}  // namespace gangline
