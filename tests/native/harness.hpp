// Members as threads of one process, over real sockets and shared memory, with no coordinator.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <functional>
#include <numeric>
#include <vector>

#include "collective/collectives.hpp"
#include "member/generation.hpp"
#include "transport/acceptor.hpp"

#define EXPECT(condition) \
  if (!(condition))       \
  throw std::logic_error(__FILE__ ":" + std::to_string(__LINE__) + ": expected " #condition)

#define TEST(name)                                                            \
  static void name();                                                         \
  static const bool name##_known = (tests().emplace_back(#name, name), true); \
  static void name()

namespace gangline {

inline auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

inline constexpr Secret kSecret{12, 34};
inline constexpr uint64_t kGeneration = 56;

inline sockaddr_in loopback(int port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

class Gang {
 public:
  // `hosts` has a letter for each rank.
  explicit Gang(const std::string& hosts) {
    for (size_t rank = 0; rank < hosts.size(); ++rank) {
      Peer& peer =
          peers.emplace_back(Peer{"127.0.0.1", 0, std::to_string(random_word()), hosts[rank], 0});
      const Identity identity{kGeneration, kSecret, int(rank)};
      auto generation = std::make_shared<Generation>(identity, Seconds(30), Seconds(60));
      acceptors_.push_back(std::make_unique<Acceptor>(listen_for(peer), Seconds(30)));
      acceptors_.back()->admit(identity, std::bind_front(&Generation::deliver, generation));
      generations.push_back(generation);
    }
    for (auto& generation : generations) generation->connect(peers, 2);
  }

  ~Gang() {
    for (auto& generation : generations) generation->close();
  }

  Communicator& lane(int rank, uint64_t id = 0) {
    std::vector<int> ranks(peers.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    return generations[rank]->lane(id, ranks);
  }

  // Runs `body` for every member at once, while this thread reads positions as a heartbeat would.
  void each(std::function<void(Communicator&)> body) {
    std::vector<std::future<void>> members;
    for (size_t rank = 0; rank < peers.size(); ++rank) {
      members.push_back(std::async(std::launch::async, body, std::ref(lane(rank))));
    }
    for (auto& member : members) {
      while (member.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
        for (auto& generation : generations) generation->positions();
      }
      member.get();
    }
  }

  std::vector<Peer> peers;
  std::vector<std::shared_ptr<Generation>> generations;

 private:
  static Fd listen_on(const void* address, socklen_t size) {
    const auto* generic = static_cast<const sockaddr*>(address);
    Fd fd(checked(socket(generic->sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket"));
    checked(bind(fd.get(), generic, size), "bind");
    checked(listen(fd.get(), SOMAXCONN), "listen");
    return fd;
  }

  static std::vector<Fd> listen_for(Peer& peer) {
    std::vector<Fd> listeners;
    sockaddr_in tcp = loopback(0);
    socklen_t size = sizeof tcp;
    listeners.push_back(listen_on(&tcp, size));
    getsockname(listeners[0].get(), (sockaddr*)&tcp, &size);
    peer.port = ntohs(tcp.sin_port);
    sockaddr_un local{AF_UNIX, {}};
    const size_t length = peer.socket.copy(local.sun_path + 1, peer.socket.size());
    listeners.push_back(listen_on(&local, offsetof(sockaddr_un, sun_path) + 1 + length));
    return listeners;
  }

  std::vector<std::unique_ptr<Acceptor>> acceptors_;
};

// An array that is also a payload.
template <class T>
struct Array {
  Array(Communicator& lane, size_t count, T value)
      : values(count, value),
        piece{(std::byte*)values.data(), (std::byte*)values.data(), count * sizeof(T)},
        payload(lane, {&piece, 1}) {}

  bool all(T value) const { return size_t(std::ranges::count(values, value)) == values.size(); }

  std::vector<T> values;
  Piece piece;
  HostPayload payload;
};

inline Signature signature_of(int64_t count) {
  Signature signature(Kind::all_reduce);
  signature.add_array(Dtype::f32, {&count, 1});
  return signature;
}

template <class Body>
void call(Communicator& lane, int64_t count, Body body) {
  lane.run(lane.take_number(), signature_of(count), Seconds(60), true, body);
}

// Sums `count` ones from each member, and checks the result.
inline void sum_ones(Communicator& lane, size_t count, bool compress = false) {
  Array array(lane, count, 1.f);
  call(lane, count,
       [&] { all_reduce(lane, array.payload, reducer_for(Dtype::f32, Op::sum), compress); });
  EXPECT(array.all(lane.size));
}

template <class Body>
std::optional<Fault::Kind> fault_of(Body body) {
  try {
    body();
  } catch (const Fault& fault) {
    return fault.kind;
  }
  return std::nullopt;
}

}  // namespace gangline
