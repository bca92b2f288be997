#include <barrier>

#include "calls.hpp"

namespace gangline {
namespace {

constexpr size_t kMoreThanALinkHolds = 2 * MiB / kItem;  // of shared memory

// Returns the sender, whose message must be `Pattern(seed_of(sender, sequence[sender]++), count)`.
int recv_any(Communicator& world, int tag, size_t count, std::vector<int>& sequence, bool blocks) {
  Values values(count);
  TestCall call(Kind::recv_any);
  call.tag = tag;
  call.inputs.emplace_back(call.arena, values.data(), Dtype::u64, std::array{int64_t(count)});
  blocks ? call.run(world) : (call.submit(world), call.wait());
  EXPECT(values == Pattern(seed_of(call.sender, sequence.at(call.sender)++), count).values());
  return call.sender;
}

}  // namespace

TEST(sendrecv_goes_round_a_ring_at_any_size) {
  for (const std::string hosts : {"a", "aa", "ab", "aab"}) {
    Gang(hosts).each([&](Communicator& world) {
      for (int tag = 0; size_t count : {0, 1, 1000, 100'001}) {
        for (int i = 0; i < kStorages; ++i) {
          shift(world.members, --tag, count, Storage((i + world.members.me) % kStorages))
              ->run(world);
        }
      }
      if (hosts == "aab")
        shift(world.members, 0, kThreeChunks, Storage(world.members.me))->run(world);
    });
  }
}

TEST(messages_keep_their_order_within_a_tag_and_pass_those_of_other_tags) {
  for (const char* hosts : {"aa", "ab"}) {
    Gang(hosts).each([](Communicator& world) {
      auto count_of = [](int i) { return i == 1 ? kMoreThanALinkHolds : i * i * 100; };
      for (int step = 0; step < 12; ++step) {
        const Storage storage = Storage(step % kStorages);
        if (world.members.me == 0) {
          send(1, step % 3, seed_of(step), count_of(step), storage)->run(world);
        } else {
          const int i = 2 - step / 4 + 3 * (step % 4);  // all of tag 2, then of 1, then of 0
          recv(0, i % 3, seed_of(i), count_of(i), storage)->run(world);
        }
      }
    });
  }
}

TEST(a_pending_receive_holds_up_no_other_call) {
  Gang("ab").each([](Communicator& world) {
    const int me = world.members.me, other = 1 - me;
    const CallPtr early = recv(other, 9, seed_of(other), 5);
    early->submit(world);
    shift(world.members, 0, 10)->run(world);
    collective(world.members, Kind::all_reduce, 10, 0)->run(world);
    send(other, 9, seed_of(me), 5)->run(world);
    early->wait();
  });
}

// Each thread has a tag of its own. It sends to every member, itself too, and receives from each.
TEST(several_threads_share_a_mailbox) {
  for (const char* hosts : {"aaa", "aab"}) {
    Gang(hosts).each([](Communicator& world) {
      const int me = world.members.me;
      on_threads(4, [&](int tag) {
        for (int round = 0; round < 30; ++round) {
          const size_t count = round % 10 == tag ? 70'000 : round;
          std::vector<CallPtr> pending;
          for (int to = 0; to < 3; ++to) {
            pending.push_back(send(to, tag, seed_of(3 * me + to, tag, round), count));
            pending.back()->submit(world);
          }
          for (int from = 0; from < 3; ++from) {
            CallPtr call = recv(from, tag, seed_of(3 * from + me, tag, round), count,
                                Storage(round % kStorages));
            if (from != me && (round + tag) % 2) {
              call->run(world);
            } else {
              pending.emplace_back(std::move(call))->submit(world);
            }
          }
          for (CallPtr& call : pending) call->wait(), call.reset();
        }
      });
    });
  }
}

TEST(recv_any_takes_each_message_once_and_each_senders_in_order) {
  for (const char* hosts : {"aaaa", "abab"}) {
    for (size_t count : {3, 30'000}) {
      Gang(hosts).each([&](Communicator& world) {
        const int me = world.members.me;
        if (me != 1) {
          send(1, 8, seed_of(me, 100), count)->run(world);
          for (int i = 0; i < 20; ++i) send(1, 7, seed_of(me, i), count)->run(world);
          return;
        }
        std::vector<int> sequence(4);
        for (int i = 0; i < 60; ++i) recv_any(world, 7, count, sequence, i % 3);
        EXPECT(sequence == std::vector({20, 0, 20, 20}));
        for (int from : {3, 0, 2}) recv(from, 8, seed_of(from, 100), count)->run(world);
      });
    }
  }
}

TEST(recv_any_outlives_a_sender_that_has_left) {
  for (const char* hosts : {"aaa", "abc"}) {
    std::barrier left(3);
    Gang(hosts).each([&](Communicator& world) {
      const int me = world.members.me;
      std::vector<int> sequence(3);
      if (me == 1) send(0, 0, seed_of(1), 5)->run(world), world.generation->close();
      left.arrive_and_wait();
      if (me == 0) {
        EXPECT(recv_any(world, 0, 5, sequence, true) == 1);
        send(2, 1, seed_of(0), 1)->run(world);
        EXPECT(recv_any(world, 0, 5, sequence, true) == 2);
        const Fault fault = fault_of([&] { recv(1, 0, 0, 5)->run(world); });
        EXPECT(fault.kind == Fault::Kind::link && fault.peer == 1);
      } else if (me == 2) {
        recv(0, 1, seed_of(0), 1)->run(world);
        send(0, 0, seed_of(2), 5)->run(world);
      }
    });
  }
}

// Each round has new subgroups, and so new links. All members start it at the same moment.
TEST(members_that_dial_each_other_at_once_end_up_with_one_link) {
  for (const std::string hosts : {"aa", "ab", "aab"}) {
    std::barrier start(hosts.size());
    Gang(hosts).each([&](Communicator& world) {
      const int me = world.members.me, size = world.members.size();
      const std::shared_ptr<void> leave(nullptr, [&](void*) { start.arrive_and_drop(); });
      for (int round = 0; round < 100; ++round) {
        Communicator group(world.generation, 2 * round + 3, world.members.ranks);
        start.arrive_and_wait();
        for (int step = 1; step < size; ++step) {
          const int to = (me + step) % size;
          for (int i : {0, 1}) send(to, 0, seed_of(round, size * me + to, i), 4)->run(group);
        }
        for (int step = 1; step < size; ++step) {
          const int from = (me + step) % size;
          for (int i : {0, 1}) recv(from, 0, seed_of(round, size * from + me, i), 4)->run(group);
        }
      }
    });
  }
}

TEST(a_message_that_does_not_fit_is_a_mismatch_and_is_not_written) {
  for (bool unexpected : {false, true}) {
    Gang("aa").each([&](Communicator& world) {
      if (world.members.me == 0) {
        send(1, 0, seed_of(0), 6)->run(world);
        return send(1, 1, seed_of(1), 1)->run(world);
      }
      if (unexpected) recv(0, 1, seed_of(1), 1)->run(world);
      TestCall call(Kind::recv);
      const Array& array = call.add_input(Pattern(seed_of(2), 5));
      const Fault fault = fault_of([&] { call.run(world); });
      EXPECT(fault.kind == Fault::Kind::mismatch && says(fault, "rank 0 sent uint64[6]"));
      EXPECT(array.holds(array.expected));
    });
  }
}

TEST(a_receive_that_times_out_names_the_sender_and_ends_the_other_calls) {
  Gang gang("abc");
  Communicator& world = *gang.worlds[0];
  const CallPtr patient = recv(1, 0, 0, 1), hasty = recv(2, 0, 0, 1);
  patient->submit(world);
  hasty->timeout = Seconds(0.02);
  // The driver of the moment gets the cause, and that may be either call's thread.
  const Fault first = fault_of([&] { hasty->run(world); });
  const Fault second = fault_of([&] { patient->wait(); });
  const bool ended_first = first.kind == Fault::Kind::ended;
  const Fault &cause = ended_first ? second : first, &effect = ended_first ? first : second;
  EXPECT(cause.kind == Fault::Kind::timeout && cause.awaited == std::vector{2});
  EXPECT(effect.kind == Fault::Kind::ended);
}

}  // namespace gangline
