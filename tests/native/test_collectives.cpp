#include <cmath>
#include <set>

#include "calls.hpp"
#include "collective/table.hpp"

namespace gangline {
namespace {

const std::string kPlacements[] = {"a", "aa", "ab", "aaa", "abc", "aab", "aaaa", "abbaa"};

// Adds the counts on both sides of each change of algorithm between `low` and `high`.
void find_thresholds(std::set<size_t>& counts, const std::function<Algorithm(size_t)>& pick,
                     size_t low, size_t high) {
  if (pick(low) == pick(high)) return;
  if (high == low + 1) return counts.insert({low, high});
  find_thresholds(counts, pick, low, (low + high) / 2);
  find_thresholds(counts, pick, (low + high) / 2, high);
}

// The thresholds are read from the table, so that tuning it leaves none of them untested.
std::set<size_t> counts_for(const Gang& gang, Kind kind) {
  std::set<size_t> counts{0, 1, 7, 20'001};
  std::vector<const Peer*> peers;
  for (const Peer& peer : gang.peers) peers.push_back(&peer);
  const Layout layout(peers, 0);
  counts.insert((layout.one_host ? 16 : 64) * KiB / kItem);  // the eager limit
  const int size = peers.size();
  auto add = [&](Task task, int members, int arrays) {
    auto pick = [&](size_t count) { return choose(task, layout, members, arrays * count * kItem); };
    find_thresholds(counts, pick, 0, MiB / kItem);
  };
  if (kind == Kind::all_reduce) add(Task::all_reduce, layout.rail.size(), 1);
  if (kind == Kind::reduce || kind == Kind::broadcast) add(Task::rooted, size, 1);
  if (kind == Kind::reduce_scatter) add(Task::reduce_scatter, size, size);
  return counts;
}

// Forces each algorithm in turn.
void with_each_algorithm(const std::function<void()>& body) {
  struct Reset {
    ~Reset() { forced_algorithm = kNotForced; }
  } reset;
  for (size_t algorithm = 0; algorithm < kAlgorithmNames.size(); ++algorithm) {
    forced_algorithm = Algorithm(algorithm);
    body();
  }
}

template <class T>
View view_of(Call& call, T* data, Dtype dtype, int64_t count) {
  return View(call.arena, data, dtype, {&count, 1});
}

}  // namespace

TEST(every_collective_on_both_sides_of_each_threshold) {
  for (const auto& hosts : kPlacements) {
    Gang gang(hosts);
    gang.each([&](Communicator& world) {
      unsigned variant = 0;
      for (Kind kind : kCollectives) {
        for (size_t count : counts_for(gang, kind)) {
          for (int i = 0; i < (count < 100 ? 12 : 5); ++i) {
            collective(world.members, kind, count, variant++)->run(world);
          }
        }
      }
    });
  }
}

TEST(every_algorithm_at_every_size) {
  for (const char* hosts : {"a", "aa", "abc", "aaaaa", "abcdef", "ababab", "abbcabc"}) {
    Gang gang(hosts);
    with_each_algorithm([&] {
      gang.each([](Communicator& world) {
        for (unsigned variant = 7 * unsigned(forced_algorithm.load()); Kind kind : kCollectives) {
          for (size_t count : {0, 1, 9, 3000, 26'001}) {
            collective(world.members, kind, count, ++variant)->run(world);
          }
        }
      });
    });
  }
}

TEST(the_double_tree_for_every_count_and_over_three_chunks) {
  forced_algorithm = Algorithm::double_tree;
  for (std::string hosts = "ab"; hosts.size() <= 20; hosts += 'a' + hosts.size()) {
    Gang(hosts).each([&](Communicator& world) {
      const size_t count = hosts.size() == 6 ? kThreeChunks : 1001;
      collective(world.members, Kind::all_reduce, count, hosts.size())->run(world);
    });
  }
  forced_algorithm = kNotForced;
}

// Each member's value is the same everywhere, and the weights of a running mean must add up.
TEST(a_half_precision_mean_weighs_every_member_alike) {
  for (const char* hosts : {"abcdefg", "aabbbcc", "abbbbbc"}) {
    Gang gang(hosts);
    with_each_algorithm([&] {
      gang.each([](Communicator& world) {
        for (Kind kind : {Kind::all_reduce, Kind::reduce}) {
          for (int64_t count : {20, 70'000}) {
            std::vector<float> values(count, world.members.me * world.members.me);
            std::vector<std::byte> halves(2 * count);
            narrow_to_bf16(halves.data(), (std::byte*)values.data(), count);
            TestCall call(kind);
            call.op = Op::mean, call.root = 3;
            call.inputs = {view_of(call, halves.data(), Dtype::bf16, count)};
            call.run(world);
            widen_from_bf16((std::byte*)values.data(), halves.data(), count);
            if (kind == Kind::reduce && world.members.me != 3) continue;
            for (float mean : values) EXPECT(std::abs(mean - 13) < 0.3);
          }
        }
      });
    });
  }
}

// Its first address plus an offset lies past its end, where another array may well start.
TEST(a_part_of_a_reversed_array_is_read_even_into_the_memory_just_after_it) {
  std::array<uint64_t, 3> memory{1, 2, 0};
  Arena arena;
  const std::array shape{int64_t{2}};
  const View reversed(arena, &memory[1], Dtype::u64, shape, std::array{-int64_t{kItem}});
  const View target(arena, &memory[1], Dtype::u64, shape);
  ScratchPool scratch;
  ArrayPayload payload(scratch, nullptr, Piece{&reversed, &target, kItem, kItem});
  payload.open(0);
  payload.close(0);
  EXPECT(memory[2] == 1);
}

TEST(every_collective_in_a_group_too_large_for_the_direct_algorithms) {
  for (const char* hosts : {"aaaaaaaaaaaaaaaaa", "abcdefghi", "abacabacc"}) {
    Gang(hosts).each([](Communicator& world) {
      for (unsigned variant = 0; Kind kind : kCollectives) {
        for (size_t count : {1, 2100})
          collective(world.members, kind, count, ++variant)->run(world);
      }
    });
  }
}

TEST(reductions_and_broadcasts_of_three_chunks) {
  for (unsigned variant = 0; const char* hosts : {"aa", "aab", "abab"}) {
    Gang(hosts).each([&](Communicator& world) {
      for (Kind kind : {Kind::all_reduce, Kind::reduce, Kind::broadcast}) {
        collective(world.members, kind, kThreeChunks, variant)->run(world);
      }
    });
    ++variant;
  }
}

TEST(gathers_and_scatters_of_two_chunks) {
  Gang("aab").each([](Communicator& world) {
    for (unsigned variant = 0; Kind kind : {Kind::reduce_scatter, Kind::all_gather, Kind::gather,
                                            Kind::scatter, Kind::all_to_all}) {
      collective(world.members, kind, kChunk / kItem, variant++)->run(world);
    }
  });
}

TEST(a_members_own_part_may_lie_inside_the_whole) {
  for (const char* hosts : {"aa", "abc", "aab"}) {
    Gang(hosts).each([](Communicator& world) {
      const int me = world.members.me, size = world.members.size();
      uint64_t total = 0;
      for (int rank = 0; rank < size; ++rank) total += seed_of(rank);
      for (size_t count : {3, 50'000}) {
        Values whole = Pattern(seed_of(me), size * count).values();
        TestCall scatter(Kind::reduce_scatter), gather(Kind::all_gather);
        scatter.has_out = gather.has_out = true;
        scatter.inputs = gather.outputs = {view_of(scatter, &whole[0], Dtype::u64, whole.size())};
        scatter.outputs = gather.inputs = {view_of(scatter, &whole[me * count], Dtype::u64, count)};
        scatter.run(world);
        gather.run(world);
        EXPECT(whole == Pattern(total, size * count).values());
      }
    });
  }
}

TEST(a_mean_of_several_dtypes_has_the_same_bits_everywhere_even_when_compressed) {
  for (const char* hosts : {"aaa", "abc", "aab"}) {
    for (size_t count : {5, 100'001}) {
      for (bool compress : {false, true}) {
        std::vector<std::vector<float>> floats(3);
        Gang(hosts).each([&](Communicator& world) {
          const int me = world.members.me;
          std::vector<double> doubles;
          for (size_t i = 0; i < count; ++i) {
            floats[me].push_back((me + 1) * (i + 0.1f));
            doubles.push_back(me * 1e6 + i);
          }
          TestCall call(Kind::all_reduce);
          call.op = Op::mean, call.compress = compress;
          call.inputs = {view_of(call, floats[me].data(), Dtype::f32, 2),
                         view_of(call, doubles.data(), Dtype::f64, count),
                         view_of(call, floats[me].data() + 2, Dtype::f32, count - 2)};
          call.run(world);
          for (size_t i = 0; i < count; ++i) {
            EXPECT(doubles[i] == 1e6 + i);
            EXPECT(std::abs(floats[me][i] / (2 * (i + 0.1)) - 1) < (compress ? 0.02 : 1e-6));
          }
        });
        EXPECT(floats[0] == floats[1] && floats[0] == floats[2]);
      }
    }
  }
}

TEST(sync_waits_for_the_last_member) {
  for (const auto& hosts : kPlacements) {
    std::atomic<size_t> arrivals = 0;
    Gang(hosts).each([&](Communicator& world) {
      for (size_t round = 0; round < hosts.size(); ++round) {
        if (world.members.me == int(round)) std::this_thread::sleep_for(Seconds(0.005));
        ++arrivals;
        TestCall(Kind::sync).run(world);
        EXPECT(arrivals >= (round + 1) * hosts.size());
      }
    });
  }
}

// Some of these calls never hear from each other. In a real job the coordinator compares their
// positions, and here they time out.
TEST(no_member_returns_from_calls_that_disagree) {
  using Change = CallPtr (*)(const Members&, Kind, size_t count);
  const Change another_kind = [](const Members& members, Kind kind, size_t count) {
    return collective(members, kind == Kind::sync ? Kind::all_reduce : Kind(int(kind) + 1), count,
                      0);
  };
  const Change another_root_or_dtype = [](const Members& members, Kind kind, size_t count) {
    CallPtr call = collective(members, kind, count, has_root(kind));
    if (has_root(kind)) return call;
    for (View& view : call->inputs) view.dtype = Dtype::i64;
    for (View& view : call->outputs) view.dtype = Dtype::i64;
    call->structure = kind == Kind::sync;
    return call;
  };
  for (int round = 0; const std::string hosts : {"ab", "aaa", "abbc", "ababcc"}) {
    for (Kind kind : kCollectives) {
      for (Change change : {another_kind, another_root_or_dtype}) {
        for (size_t count : {0, 17000}) {
          const int odd_one = ++round / 2 % hosts.size();
          std::vector<Fault> faults(hosts.size(), generation_ended());
          Gang(hosts).each([&](Communicator& world) {
            TestCall(Kind::sync).run(world);
            const CallPtr call = world.members.me == odd_one
                                     ? change(world.members, kind, count)
                                     : collective(world.members, kind, count, 0);
            call->timeout = Seconds(0.04);
            const Fault fault = fault_of([&] { world.run(*call); });
            EXPECT(fault.call == 2 && world.generation->ended);
            faults[world.members.me] = fault;
          });
          for (const Fault& fault : faults) {
            // A member that times out in the middle of a handshake drops that link.
            const Fault& cause = fault.kind == Fault::Kind::link ? faults[fault.peer] : fault;
            EXPECT(fault.kind == Fault::Kind::mismatch || cause.kind == Fault::Kind::timeout);
          }
        }
      }
    }
  }
}

TEST(a_mismatch_names_both_calls) {
  for (const char* hosts : {"aa", "ab"}) {
    Gang(hosts).each([](Communicator& world) {
      const CallPtr call = collective(world.members, Kind::all_reduce, 100 + world.members.me, 0);
      const Fault fault = fault_of([&] { call->run(world); });
      EXPECT(fault.kind == Fault::Kind::mismatch && fault.peer == 1 - world.members.me);
      EXPECT(says(fault, "rank 0 called all_reduce(uint64[100])"));
      EXPECT(says(fault, "rank 1 called all_reduce(uint64[101])"));
    });
  }
}

TEST(a_refused_call_uses_up_its_number) {
  Gang("aa").each([](Communicator& world) {
    auto make_refused_call = [&] {
      const CallPtr call = collective(world.members, Kind::broadcast, 4, 0);
      call->root = 2;
      EXPECT(is_refused([&] { call->run(world); }));
    };
    make_refused_call();
    collective(world.members, Kind::all_reduce, 4, 0)->run(world);
    if (world.members.me == 0) make_refused_call();
    const Fault fault = fault_of([&] { TestCall(Kind::sync).run(world); });
    EXPECT(fault.kind == Fault::Kind::mismatch && says(fault, "still uses up its number"));
  });
}

TEST(an_out_that_cannot_hold_what_the_others_send_is_a_mismatch) {
  for (const char* hosts : {"aa", "ab"}) {
    Gang gang(hosts);
    gang.each([&](Communicator& world) {
      TestCall call(Kind::all_gather);
      call.add_input(Pattern(seed_of(world.members.me), 10'000));
      call.add_output({Pattern(seed_of(0), 10'000), Pattern(seed_of(1), 9'999 + world.members.me)});
      if (world.members.me == 1) {
        try {
          call.run(world);  // which is right, if the other's array was sent in time
        } catch (const Fault& fault) {
          EXPECT(fault.kind == Fault::Kind::ended);
        }
        return;
      }
      const Fault fault = fault_of([&] { call.run(world); });
      EXPECT(fault.kind == Fault::Kind::mismatch && says(fault, "lengths add up to 20000"));
      gang.generations[1]->end();
    });
  }
}

}  // namespace gangline
