#include <deque>

#include "harness.hpp"
#include "member/heartbeat.hpp"

namespace gangline {

const std::string kPlacements[] = {"a", "aa", "ab", "aaa", "abc", "aab", "abbaa"};
constexpr size_t kSeveralChunks = 2 * kChunk / sizeof(float) + 3;

TEST(all_reduce_at_every_size_and_placement) {
  for (const auto& hosts : kPlacements) {
    Gang(hosts).each([](Communicator& lane) {
      for (size_t count : {0, 1, 1000, 5000, 100'001}) sum_ones(lane, count);
      sum_ones(lane, 100'001, true);
      if (lane.size == 3) sum_ones(lane, kSeveralChunks);
    });
  }
}

TEST(pieces_are_gathered_into_chunks_and_scattered_back) {
  Gang("aab").each([](Communicator& lane) {
    std::deque<Array<float>> arrays;
    std::vector<Piece> pieces;
    for (size_t count : {size_t{3}, size_t{0}, kSeveralChunks, size_t{77}}) {
      pieces.push_back(arrays.emplace_back(lane, count, 2.f).piece);
    }
    HostPayload payload(lane, pieces);
    call(lane, 0, [&] { all_reduce(lane, payload, reducer_for(Dtype::f32, Op::prod)); });
    for (auto& array : arrays) EXPECT(array.all(8));
  });
}

TEST(broadcast_and_reduce_scatter) {
  for (const char* hosts : {"aaa", "abc"}) {
    Gang(hosts).each([](Communicator& lane) {
      for (size_t count : {size_t{0}, size_t{9}, kChunk / sizeof(int)}) {
        Array shared(lane, count + 1, lane.me), mine(lane, count + lane.me, 0);
        std::deque<Array<int>> parts;
        std::vector<Payload*> inputs;
        for (int seat = 0; seat < 3; ++seat) {
          inputs.push_back(&parts.emplace_back(lane, count + seat, seat + lane.me).payload);
        }
        call(lane, count, [&] {
          agree(lane);
          broadcast(lane, shared.payload, 2);
          reduce_scatter(lane, inputs, mine.payload, reducer_for(Dtype::i32, Op::sum));
        });
        EXPECT(shared.all(2));
        EXPECT(mine.all(3 * lane.me + 3));
      }
    });
  }
}

TEST(posted_and_blocking_calls_take_turns_while_another_lane_runs) {
  Gang gang("aab");
  gang.each([&](Communicator& lane) {
    auto beside = std::async(std::launch::async, [&] { sum_ones(gang.lane(lane.me, 1), 50'000); });
    Array array(lane, 10'000, 1.f);
    for (int i = 0; i < 5; ++i) {
      lane.post(std::packaged_task<void()>([&, number = lane.take_number()] {
        lane.run(number, signature_of(1), Seconds(60), false, [&] {
          HostPayload payload(lane, {&array.piece, 1});
          all_reduce(lane, payload, reducer_for(Dtype::f32, Op::sum));
        });
      }));
      lane.skip(lane.take_number());
    }
    sum_ones(lane, 1);
    EXPECT(array.all(3 * 3 * 3 * 3 * 3));
    beside.get();
  });
}

TEST(calls_that_disagree_never_return) {
  for (const char* hosts : {"aa", "ab"}) {
    Gang(hosts).each([](Communicator& lane) {
      EXPECT(fault_of([&] { sum_ones(lane, 1000 - lane.me); }) == Fault::Kind::mismatch);
    });
  }
}

TEST(closing_from_another_thread_stops_every_call_at_any_moment) {
  for (int round = 0; round < 40; ++round) {
    Gang gang(kPlacements[1 + round % 6]);
    int ends[2];
    checked(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "socketpair");
    Heartbeat heartbeat{Fd(ends[0]), Fd(ends[1]), Seconds(0.004), Seconds(60)};
    heartbeat.follow(gang.generations[0], Seconds(0.001));
    std::jthread closer([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(round));
      for (auto& generation : gang.generations) generation->close();
    });
    gang.each([&](Communicator& lane) {
      const auto fault = fault_of([&] {
        for (;;) sum_ones(lane, round % 2 ? 10 : 100'000);
      });
      EXPECT(fault == Fault::Kind::ended || fault == Fault::Kind::link);
    });
  }
}

}  // namespace gangline
