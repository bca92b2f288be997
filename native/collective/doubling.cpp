// All-reduce for arrays so small that only the number of rounds matters. Members repeat each
// other's arithmetic, always with the lower rank on the left, so that their bits agree.
#include <bit>
#include <numeric>

#include "collective/algorithms.hpp"
#include "collective/transfer.hpp"

namespace gangline {

void reduce_directly(Context& context, const Team& team, Buffer data, const Reducer& reducer) {
  const size_t size = data.size();
  const ScratchPool::Lease scratch = context.scratch().take(size * team.size());
  const Buffer all = scratch.buffer();
  std::vector<Outgoing> sends;
  std::vector<Incoming> receives;
  for (int distance = 1; distance < team.size(); ++distance) {
    const int other = team.wrap(team.me + distance);
    Channel* channel = context.channel(team.ranks[other]);
    sends.push_back({channel, data});
    receives.push_back({channel, all.subspan(other * size, size)});
  }
  std::ranges::copy(data, all.data() + team.me * size);
  context.drive([&] {
    const bool sent = pump_all(sends);
    return pump_all(receives) && sent;
  });
  for (int next = 1, merged = team.weights[0]; next < team.size(); merged += team.weights[next++]) {
    reducer.merge(data.data(), next == 1 ? all.data() : data.data(), all.data() + next * size, size,
                  {merged, team.weights[next]});
  }
  reducer.finish(data, team.total);
}

// Recursive doubling needs a power of two of participants. The first members pair up until there
// are that many: the odd one of a pair hands its array to the even one, and gets the result from
// it.
void reduce_by_doubling(Context& context, const Team& team, Buffer data, const Reducer& reducer) {
  const int participants = std::bit_floor(unsigned(team.size())),
            pairs = team.size() - participants;
  const bool paired = team.me < 2 * pairs;
  const int me = paired ? team.me / 2 : team.me - pairs;
  auto member_of = [&](int index) { return index + std::min(index, pairs); };
  auto channel_to = [&](int member) { return context.channel(team.ranks[member]); };
  auto weight_of = [&](int first, int count) {
    return std::reduce(team.weights.begin() + member_of(first),
                       team.weights.begin() + member_of(first + count));
  };

  if (paired && team.me % 2) {
    complete(context, Outgoing{channel_to(team.me - 1), data});
    return complete(context, Incoming{channel_to(team.me - 1), data});
  }
  const ScratchPool::Lease scratch = context.scratch().take(data.size());
  const Buffer theirs = scratch.buffer();
  if (paired) {
    complete(context, Incoming{channel_to(team.me + 1), theirs});
    reducer.merge(data.data(), data.data(), theirs.data(), data.size(),
                  {team.weights[team.me], team.weights[team.me + 1]});
  }
  for (int width = 1; width < participants; width *= 2) {
    Channel* partner = channel_to(member_of(me ^ width));
    complete(context, Outgoing{partner, data}, Incoming{partner, theirs});
    const int first = me & ~(2 * width - 1);
    const auto [left, right] = me & width ? std::pair(theirs, data) : std::pair(data, theirs);
    reducer.merge(data.data(), left.data(), right.data(), data.size(),
                  {weight_of(first, width), weight_of(first + width, width)});
  }
  reducer.finish(data, team.total);
  if (paired) complete(context, Outgoing{channel_to(team.me + 1), data});
}

}  // namespace gangline
