// Calls of all sorts at once, and the ends of subgroups and generations.
#include <sys/socket.h>

#include <filesystem>
#include <random>

#include "calls.hpp"
#include "member/heartbeat.hpp"

namespace gangline {
namespace {

// A real heartbeat thread, which reports on one generation every millisecond. Its server takes the
// upgrade and then answers nothing, so after half of `liveness` the thread dials again.
struct Follower {
  Follower(std::shared_ptr<Generation> generation, Seconds liveness)
      : listener(listen_on_loopback(port)),
        heartbeat({"127.0.0.1", port, "GET", "", ""}, liveness),
        server(accept_one(listener)) {
    const std::string_view answer = "HTTP/1.1 101 OK\r\n\r\n";
    ::send(server.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
    heartbeat.follow(std::move(generation), Seconds(0.001));
  }

  int port = 0;
  Fd listener;
  Heartbeat heartbeat;
  Fd server;
};

// Makes random calls that all members agree on. Each member chooses for itself which of them block.
// A call is freed as soon as it is over, so ASan sees it if the engine touches one later.
void make_random_calls(Communicator& group, unsigned seed, int calls) {
  std::minstd_rand shared(seed + 1), own(seed_of(seed, group.members.me));
  std::deque<CallPtr> pending;
  for (int i = 0; i < calls; ++i) {
    const size_t count = shared() % 8 ? shared() % 20 : shared() % 30'000;
    const size_t pick = shared() % (std::size(kCollectives) + 2);
    CallPtr call = pick < std::size(kCollectives)
                       ? collective(group.members, kCollectives[pick], count, shared())
                       : shift(group.members, i, count);
    if (own() % 3 == 0) {
      call->run(group);
    } else {
      pending.emplace_back(std::move(call))->submit(group);
    }
    for (; pending.size() > own() % 16; pending.pop_front()) pending.front()->wait();
  }
  for (; !pending.empty(); pending.pop_front()) pending.front()->wait();
}

size_t count_entries(const char* folder) {
  return std::ranges::distance(std::filesystem::directory_iterator(folder));
}

void expect_cut_short(std::function<void()> body) {
  const Fault fault = fault_of(body);
  if (fault.kind != Fault::Kind::ended && fault.kind != Fault::Kind::link) throw fault;
}

}  // namespace

TEST(blocking_and_submitted_calls_mix_while_a_subgroup_runs_beside_them) {
  for (unsigned seed = 0; const char* hosts : {"a", "aa", "ab", "aab", "abbaa"}) {
    Gang(hosts).each([&](Communicator& world) {
      const std::vector<int>& ranks = world.members.ranks;
      Communicator reversed(world.generation, 3, {ranks.rbegin(), ranks.rend()});
      on_threads(2, [&](int i) { make_random_calls(i ? reversed : world, seed + i, 200); });
    });
    seed += 2;
  }
}

TEST(each_call_sees_the_result_of_the_one_before) {
  Gang("aab").each([](Communicator& world) {
    Array array(Pattern(seed_of(world.members.me), 10'000), Storage::strided);
    uint64_t seed = seed_of(0) + seed_of(1) + seed_of(2);
    std::deque<TestCall> sums;
    for (int i = 0; i < 5; ++i) {
      TestCall& sum = sums.emplace_back(Kind::all_reduce);
      sum.inputs = {array.view(sum)};
      sum.submit(world);
    }
    TestCall control(Kind::control);
    bool right = false;
    control.body = [&] { right = array.holds({Pattern(seed * 3 * 3 * 3 * 3, 10'000)}); };
    control.run(world);
    EXPECT(right && control.signature.call == 6);
    for (TestCall& sum : sums) sum.wait();
  });
}

TEST(subgroups_close_while_the_heartbeat_reads_them_and_leave_nothing_behind) {
  Gang gang("aab");
  const Follower follower(gang.generations[0], Seconds(600));
  const size_t descriptors = count_entries("/proc/self/fd");
  constexpr unsigned kRounds = 60;
  gang.each([](Communicator& world) {
    for (unsigned round = 0; round < kRounds; ++round) {
      std::vector<int> ranks{2, 0, 1};
      if (round % 2) std::erase(ranks, round % 3);
      if (!std::ranges::count(ranks, world.members.me)) continue;
      Communicator group(world.generation, 2 * round + 3, ranks);
      make_random_calls(group, round, 4);
      const CallPtr last = collective(group.members, Kind::all_gather, 10, round);
      const CallPtr message = shift(group.members, -1, 10);
      last->submit(group);
      message->submit(group);
      group.close();
      EXPECT(is_refused([&] { TestCall(Kind::sync).run(group); }));
      last->wait();
      message->wait();
    }
  });
  for (auto& generation : gang.generations) {
    EXPECT(generation->positions().size() == 1);
    EXPECT(generation->closed_positions().size() == 2 * (kRounds - kRounds / 6));
  }
  // An acceptor may still hold the socket of a dial that it has just turned down.
  const auto deadline = Clock::now() + Seconds(10);
  while (count_entries("/proc/self/fd") > descriptors) EXPECT(Clock::now() < deadline);
}

TEST(a_call_that_needs_a_member_which_has_closed_the_subgroup_says_so) {
  for (const char* hosts : {"aa", "ab"}) {
    for (bool linked : {false, true}) {
      for (int closer : {0, 1}) {
        Gang(hosts).each([&](Communicator& world) {
          Communicator group(world.generation, 3, {0, 1});
          if (linked) TestCall(Kind::sync).run(group);
          if (world.members.me == closer) return;
          const Fault fault = fault_of([&] { TestCall(Kind::sync).run(group); });
          EXPECT(fault.kind == Fault::Kind::closed && fault.peer == closer);
        });
      }
    }
  }
}

TEST(a_call_behind_a_stuck_one_times_out_and_names_it) {
  Gang gang("aa");
  Communicator& world = *gang.worlds[0];
  const CallPtr stuck = collective(world.members, Kind::all_reduce, 4, 0);
  stuck->submit(world);
  while (gang.generations[0]->positions()[0].call == 0) std::this_thread::yield();
  TestCall behind(Kind::sync);
  behind.timeout = Seconds(0.01);
  const Fault fault = fault_of([&] { behind.run(world); });
  EXPECT(fault.kind == Fault::Kind::timeout && says(fault, "all_reduce(uint64[4])"));
  EXPECT(fault_of([&] { stuck->wait(); }).kind == Fault::Kind::ended);
}

TEST(closing_the_generation_at_any_moment_ends_every_call) {
  const std::string placements[] = {"aa", "ab", "aaa", "abc", "aab"};
  for (unsigned round = 0; round < 100; ++round) {
    Gang gang(placements[round % std::size(placements)]);
    const Follower follower(gang.generations[0], Seconds(0.004));
    const std::jthread closer([&] {
      std::this_thread::sleep_for(std::chrono::microseconds(8 * round * round));
      gang.close();
    });
    gang.each([&](Communicator& world) {
      const int next = (world.members.me + 1) % world.members.size();
      Communicator group(world.generation, 3, world.members.ranks);
      Communicator idle(world.generation, 5, world.members.ranks);
      // Nobody makes the other halves of these messages.
      const CallPtr unsent = recv(next, -1, 0, 10), unread = send(next, 0, 0, MiB / kItem);
      TestCall from_anyone(Kind::recv_any), blocked(Kind::recv_any);
      from_anyone.tag = blocked.tag = -2;
      from_anyone.add_input({1, 1}), blocked.add_input({2, 1});
      unsent->submit(world), unread->submit(idle), from_anyone.submit(group);
      on_threads(3, [&](int i) {
        expect_cut_short([&] {
          i == 2 ? blocked.run(world) : make_random_calls(i ? group : world, round + i, 1'000'000);
        });
      });
      expect_cut_short([&] { unsent->wait(); });
      expect_cut_short([&] { from_anyone.wait(); });
      expect_cut_short([&] {
        unread->wait();  // which succeeds if TCP has taken all of it
        TestCall(Kind::sync).run(idle);
      });
      TestCall late(Kind::sync);
      late.submit(world);
      EXPECT(fault_of([&] { late.wait(); }).kind == Fault::Kind::ended);
    });
  }
}

}  // namespace gangline
