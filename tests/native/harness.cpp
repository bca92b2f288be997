#include "harness.hpp"

#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <future>
#include <numeric>

namespace gangline {
namespace {

Fd listen_on(const void* address, socklen_t size) {
  const auto* generic = static_cast<const sockaddr*>(address);
  Fd fd(checked(socket(generic->sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket"));
  checked(bind(fd.get(), generic, size), "bind");
  checked(listen(fd.get(), SOMAXCONN), "listen");
  return fd;
}

std::vector<Fd> listen_for(Peer& peer) {
  std::vector<Fd> listeners;
  listeners.push_back(listen_on_loopback(peer.port));
  sockaddr_un local{AF_UNIX, {}};
  const size_t length = peer.socket.copy(local.sun_path + 1, peer.socket.size());
  listeners.push_back(listen_on(&local, offsetof(sockaddr_un, sun_path) + 1 + length));
  return listeners;
}

}  // namespace

Fd listen_on_loopback(int& port) {
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  Fd listener = listen_on(&address, size);
  getsockname(listener.get(), (sockaddr*)&address, &size);
  port = ntohs(address.sin_port);
  return listener;
}

Fd accept_one(const Fd& listener) {
  pollfd entry{listener.get(), POLLIN, 0};
  poll(&entry, 1, 30'000);
  Fd socket(checked(accept(listener.get(), nullptr, nullptr), "accept"));
  set_tcp_option(socket, TCP_NODELAY);
  return socket;
}

void fail_test(const char* file, int line, const char* condition) {
  throw std::logic_error(file + (":" + std::to_string(line)) + ": expected " + condition);
}

Gang::Gang(const std::string& letters, bool encrypted) : hosts(letters) {
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  for (int rank : ranks) {
    Peer& peer = peers.emplace_back(
        Peer{"127.0.0.1", 0, std::to_string(random_word()), hosts[rank], hosts[rank]});
    const Identity identity{kGeneration, kSecret, rank, encrypted};
    const Seconds trace(rank % 2 ? 0.001 : 0);  // so that the sanitizers see both ways
    auto generation = std::make_shared<Generation>(identity, Seconds(30), Seconds(60), trace);
    acceptors_.push_back(std::make_unique<Acceptor>(listen_for(peer), Seconds(30), Seconds(30)));
    acceptors_.back()->admit(identity, generation);
    worlds.push_back(std::make_unique<Communicator>(generation, kWorld, ranks));
    generations.push_back(generation);
  }
  for (auto& generation : generations) generation->connect(peers, 2, 3);
}

void Gang::close() {
  for (auto& generation : generations) generation->close();
}

void Gang::each(std::function<void(Communicator&)> body) {
  const std::jthread heartbeat([this](std::stop_token stop) {
    while (!stop.stop_requested()) {
      for (auto& generation : generations) generation->positions(), generation->recent_calls();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  std::atomic<bool> failed = false;
  on_threads(worlds.size(), [&](int rank) {
    try {
      body(*worlds[rank]);
    } catch (const std::exception& error) {
      if (failed.exchange(true)) return;
      for (auto& generation : generations) generation->end();
      throw std::logic_error("rank " + std::to_string(rank) + " of " + hosts + ": " + error.what());
    }
  });
}

void on_threads(int count, std::function<void(int)> body) {
  std::vector<std::future<void>> threads;
  for (int i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, body, i));
  for (auto& thread : threads) thread.get();
}

Fault fault_of(std::function<void()> body) {
  try {
    body();
  } catch (const Fault& fault) {
    return fault;
  }
  throw std::logic_error("a call returned, and it should have failed");
}

bool is_refused(std::function<void()> body) {
  try {
    body();
  } catch (const Refusal&) {
    return true;
  }
  return false;
}

}  // namespace gangline
