#include "collective/table.hpp"

#include <limits>

namespace gangline {
namespace {

enum class Placement {
  any,
  one_host,
  flat,  // one host, or one member on each
};

constexpr int kMany = std::numeric_limits<int>::max();
constexpr size_t kAny = std::numeric_limits<size_t>::max();

struct Rule {
  Kind kind;
  Placement placement;
  int fewest_members, most_members;
  size_t most_bytes, most_bytes_in_all;  // of one member's payload, and of all members' together
  Algorithm algorithm;
};

// The first rule that fits is used. Small payloads want few rounds, and large ones want each link
// to carry each byte as few times as it can. Kinds that are not listed have only one algorithm.
constexpr Rule kRules[] = {
    {Kind::all_reduce, Placement::one_host, 3, 16, kAny, 16 * KiB, Algorithm::direct},
    {Kind::all_reduce, Placement::one_host, 1, kMany, 16 * KiB, kAny, Algorithm::doubling},
    {Kind::all_reduce, Placement::one_host, 1, kMany, kAny, kAny, Algorithm::ring},
    {Kind::all_reduce, Placement::any, 1, kMany, 64 * KiB, kAny, Algorithm::doubling},
    {Kind::all_reduce, Placement::any, 1, kMany, kAny, kAny, Algorithm::ring},

    {Kind::reduce, Placement::any, 1, kMany, 64 * KiB, kAny, Algorithm::tree},
    {Kind::reduce, Placement::any, 1, kMany, kAny, kAny, Algorithm::chain},

    {Kind::broadcast, Placement::any, 1, kMany, 64 * KiB, kAny, Algorithm::tree},
    {Kind::broadcast, Placement::any, 1, kMany, kAny, kAny, Algorithm::chain},

    // Members do not know each other's sizes beforehand, so these go by the count alone.
    {Kind::all_gather, Placement::flat, 1, 8, kAny, kAny, Algorithm::direct},
    {Kind::all_gather, Placement::any, 1, kMany, kAny, kAny, Algorithm::ring},
};

}  // namespace

Algorithm choose(Kind kind, const Layout& layout, int members, size_t bytes) {
  for (const Rule& rule : kRules) {
    if (rule.kind != kind || members < rule.fewest_members || members > rule.most_members) continue;
    if (bytes > rule.most_bytes || bytes * members > rule.most_bytes_in_all) continue;
    if (rule.placement == Placement::one_host && !layout.one_host) continue;
    if (rule.placement == Placement::flat && layout.hierarchical()) continue;
    return rule.algorithm;
  }
  throw std::logic_error("no rule for " + std::string(kKindNames[size_t(kind)]));
}

}  // namespace gangline
