// The test runner's macros, and members as threads of one process. They use real sockets and shared
// memory, and have no coordinator.
#pragma once

#include <netinet/in.h>

#include <functional>
#include <vector>

#include "collective/communicator.hpp"

#define EXPECT(condition) \
  if (!(condition)) gangline::fail_test(__FILE__, __LINE__, #condition)

#define TEST(name)                                                            \
  static void name();                                                         \
  static const bool name##_known = (tests().emplace_back(#name, name), true); \
  static void name()

namespace gangline {

std::vector<std::pair<const char*, void (*)()>>& tests();

// A test throws this if the system lacks what it needs.
struct Skipped {
  const char* why;
};

[[noreturn]] void fail_test(const char* file, int line, const char* condition);

inline constexpr Secret kSecret{12, 34};
inline constexpr uint64_t kGeneration = 56;

inline sockaddr_in loopback(int port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

Fd listen_on_loopback(int& port);
Fd accept_one(const Fd& listener);  // waits for it

class Gang {
 public:
  // `hosts` has a letter for each rank. Ranks with the same letter share memory. Others use TCP,
  // as if between machines.
  explicit Gang(const std::string& hosts, bool encrypted = false);
  ~Gang() { close(); }

  // Runs `body` for every member at once, while this thread reads positions as a heartbeat would.
  // If one throws, the generation ends for all, and this throws the first error.
  void each(std::function<void(Communicator&)> body);

  void close();

  const std::string hosts;
  std::vector<Peer> peers;
  std::vector<std::shared_ptr<Generation>> generations;
  std::vector<std::unique_ptr<Communicator>> worlds;

 private:
  std::vector<std::unique_ptr<Acceptor>> acceptors_;
};

// Runs `body(0)` to `body(count - 1)` on threads of their own, and throws the first error.
void on_threads(int count, std::function<void(int)> body);

// The Fault that `body` throws. It is an error if there is none.
Fault fault_of(std::function<void()> body);
bool is_refused(std::function<void()> body);

inline bool says(const std::exception& error, std::string_view text) {
  return std::string_view(error.what()).find(text) != std::string_view::npos;
}

}  // namespace gangline
