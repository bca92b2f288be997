#include "collective/table.hpp"

#include <algorithm>
#include <limits>

namespace gangline {
namespace {

enum class Placement {
  any,
  one_host,
  flat,      // one host, or one member on each
  machines,  // more than one machine, so that a round costs more than a few sends do
};

constexpr int kMany = std::numeric_limits<int>::max();
constexpr size_t kAny = std::numeric_limits<size_t>::max();

constexpr size_t kLeastForRail = 64 * KiB;

struct Rule {
  Placement placement;
  int fewest_members, most_members;
  size_t most_bytes, most_for_each;  // the task's size, and that divided by the members
  Algorithm algorithm;
};

using enum Placement;

// The first rule that fits is used, and the last one fits everything. Small payloads want few
// rounds, and large ones want each link to carry each byte as few times as it can.

constexpr Rule kAllReduce[] = {
    {one_host, 3, 4, 4 * KiB, kAny, Algorithm::direct},
    {one_host, 5, 16, 1 * KiB, kAny, Algorithm::direct},
    {one_host, 1, kMany, 16 * KiB, kAny, Algorithm::doubling},
    {one_host, 9, kMany, kAny, 8 * KiB, Algorithm::double_tree},
    {one_host, 1, kMany, kAny, kAny, Algorithm::ring},
    {machines, 3, 3, 128 * KiB, kAny, Algorithm::direct},
    {machines, 4, 8, 32 * KiB, kAny, Algorithm::direct},
    {machines, 1, kMany, 128 * KiB, kAny, Algorithm::doubling},
    {any, 1, 2, 256 * KiB, kAny, Algorithm::doubling},
    {any, 1, kMany, 32 * KiB, kAny, Algorithm::doubling},
    {any, 4, kMany, kAny, 128 * KiB, Algorithm::double_tree},
    {any, 9, kMany, kAny, kAny, Algorithm::double_tree},
    {any, 1, kMany, kAny, kAny, Algorithm::ring},
};

constexpr Rule kRooted[] = {
    {flat, 1, kMany, 128 * KiB, kAny, Algorithm::doubling},
    {any, 5, kMany, kAny, 128 * KiB, Algorithm::binary_tree},
    {any, 1, kMany, kAny, kAny, Algorithm::chain},
};

constexpr Rule kReduceScatter[] = {
    {one_host, 1, 16, kAny, kAny, Algorithm::direct},
    {machines, 3, 3, kAny, 8 * KiB, Algorithm::all_reduce},
    {any, 4, kMany, kAny, 8 * KiB, Algorithm::all_reduce},
    {any, 9, kMany, kAny, 64 * KiB, Algorithm::all_reduce},
    {flat, 1, 8, kAny, kAny, Algorithm::direct},
    {any, 1, kMany, kAny, kAny, Algorithm::ring},
};

// Members do not know each other's sizes beforehand, so these two go by the count alone.
constexpr Rule kAnnounce[] = {
    {any, 1, 16, kAny, kAny, Algorithm::direct},
    {any, 1, kMany, kAny, kAny, Algorithm::doubling},
};

constexpr Rule kAnnounceToAll[] = {
    {one_host, 1, 16, kAny, kAny, Algorithm::direct},
    {flat, 1, 3, kAny, kAny, Algorithm::direct},
    {any, 1, kMany, kAny, kAny, Algorithm::doubling},
};

constexpr Rule kSpread[] = {
    {any, 4, kMany, kAny, 128 * KiB, Algorithm::doubling},
    {any, 1, kMany, kAny, kAny, Algorithm::ring},
};

constexpr std::span<const Rule> kRules[] = {kAllReduce, kRooted,        kReduceScatter,
                                            kAnnounce,  kAnnounceToAll, kSpread};

bool fits(const Rule& rule, const Layout& layout, int members, size_t bytes) {
  return members >= rule.fewest_members && members <= rule.most_members &&
         bytes <= rule.most_bytes &&
         (rule.most_for_each == kAny || bytes <= rule.most_for_each * members) &&
         (rule.placement != one_host || layout.one_host) &&
         (rule.placement != machines || !layout.one_machine) &&
         (rule.placement != flat || !layout.hierarchical());
}

}  // namespace

Algorithm choose(Task task, const Layout& layout, int members, size_t bytes) {
  const std::span<const Rule> rules = kRules[size_t(task)];
  if (const auto forced = forced_algorithm.load(std::memory_order_relaxed); forced != kNotForced) {
    if (std::ranges::count(rules, forced, &Rule::algorithm)) return forced;
  }
  auto suits = [&](const Rule& rule) { return fits(rule, layout, members, bytes); };
  return std::ranges::find_if(rules, suits)->algorithm;
}

int rails_for(const Layout& layout, size_t bytes) {
  return std::min<size_t>(layout.rails, bytes / kLeastForRail);
}

}  // namespace gangline
