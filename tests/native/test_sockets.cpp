// TLS on a socket, and the heartbeat's WebSocket.
#include <sys/socket.h>

#include <random>

#include "calls.hpp"
#include "transport/tls.hpp"
#include "transport/websocket.hpp"

namespace gangline {
namespace {

struct Pair {
  Pair(const std::string& dialler_key, const std::string& acceptor_key) {
    int ends[2];
    checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), "socketpair");
    const int small = 4 * KiB;  // so that sends are cut short
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &small, sizeof small);
    dialler = Socket(Fd(ends[0])), acceptor = Socket(Fd(ends[1]));
    dialler.encrypt(Tls::with_key(dialler_key, true));
    acceptor.encrypt(Tls::with_key(acceptor_key, false));
    while (dialler.shake_hands() | acceptor.shake_hands()) continue;
  }
  Socket dialler, acceptor;
};

template <class Body>
bool throws(Body body) {
  try {
    body();
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}

bool is_ready(const Socket& socket) {
  pollfd entry{socket.fd().get(), POLLIN, 0};
  return socket.has_unread() || poll(&entry, 1, 0) > 0;
}

}  // namespace

TEST(tls_needs_the_same_key_at_both_ends) {
  EXPECT(throws([] { Pair("one key", "another"); }));
}

TEST(all_that_tls_has_counted_arrives_with_no_further_send_and_before_the_close) {
  std::mt19937 random(1);
  std::vector<std::byte> sent(3 * MiB), received(sent.size());
  for (std::byte& byte : sent) byte = std::byte(random());
  Pair pair("key", "key");
  auto cut = [&](Buffer rest) {
    const Buffer some =
        rest.first(std::min<size_t>(rest.size(), 1 + random() % (1 << random() % 19)));
    const size_t head = std::min<size_t>(some.size(), random() % 100);
    return std::array{part_of(some.first(head)), part_of(some.subspan(head))};
  };
  Buffer unsent = sent, missing = received;
  while (!unsent.empty()) {
    unsent = unsent.subspan(pair.dialler.send(cut(unsent)));
    if (unsent.empty()) pair.dialler = Socket();
    while (missing.size() > unsent.size()) {
      EXPECT(is_ready(pair.acceptor));
      missing = missing.subspan(pair.acceptor.receive(cut(missing)));
    }
    if (!missing.empty()) missing = missing.subspan(pair.acceptor.receive(cut(missing)));
  }
  EXPECT(sent == received);
  EXPECT(throws([&] { pair.acceptor.receive(cut(received)); }));
}

TEST(encrypted_links_carry_every_call_on_several_streams) {
  Gang gang("aabc", true);
  gang.each([](Communicator& world) {
    for (size_t count : {1, 3000, 200'000}) {
      for (auto kind : kCollectives) collective(world.members, kind, count, 1)->run(world);
      shift(world.members, 0, count)->run(world);
    }
  });
}

TEST(a_websocket_takes_its_frames_in_any_pieces_and_survives_any_bytes) {
  using namespace std::string_literals;
  const std::string honest = "HTTP/1.1 101 OK\r\n\r\n\x82\x00\x89\x01?\x8a\x00\x82\x01?"s;
  std::mt19937 random(2);
  int port;
  const Fd listener = listen_on_loopback(port);
  for (int round = 0; round < 500; ++round) {
    std::string bytes = honest;
    if (round % 2) bytes[random() % bytes.size()] = random();
    WebSocket client({"127.0.0.1", port, "GET", "", ""});
    const Fd server = accept_one(listener);
    std::vector<std::string> messages;
    const bool failed = throws([&] {
      for (size_t at = 0; at < bytes.size();) {
        const size_t size = std::min<size_t>(bytes.size() - at, 1 + random() % 8);
        at += checked(::send(server.get(), bytes.data() + at, size, MSG_NOSIGNAL), "send");
        pollfd entry{client.awaited().fd, POLLIN, 0};
        poll(&entry, 1, 10'000);
        std::ranges::move(client.advance(), back_inserter(messages));
      }
    });
    EXPECT(round % 2 || (!failed && messages == std::vector{""s, "?"s}));
  }
}

}  // namespace gangline
