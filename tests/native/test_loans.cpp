// Buffers that a member of the same host reads straight from the sender's memory.
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "calls.hpp"
#include "transport/copier.hpp"
#include "transport/loans.hpp"

namespace gangline {
namespace {

constexpr size_t kLarge = 6 * MiB / kItem;

// Both ends of one direction, in one process.
struct Ends {
  explicit Ends(Stamp stamp = Stamp::of_this_process())
      : borrower(offer, receipt, getpid(), stamp) {}

  Offer offer{};
  Receipt receipt{};
  Lender lender{offer, receipt};
  Borrower borrower;
};

void need_cross_memory() {
  if (process_vm_readv(getpid(), nullptr, 0, nullptr, 0, 0) < 0) {
    throw Skipped{"there is no process_vm_readv, as under qemu"};
  }
}

}  // namespace

// No coordinator tells the receiver that the sender has failed, so only the withdrawal can.
TEST(a_buffer_whose_call_has_failed_is_never_received) {
  for (Storage storage : {Storage::contiguous, Storage::shared}) {
    Gang gang("aa");
    gang.each([](Communicator& world) { shift(world.members, 0, 1)->run(world); });
    const CallPtr sent = send(1, 0, seed_of(1), kLarge, storage);
    const CallPtr received = recv(0, 0, seed_of(1), kLarge);
    sent->timeout = received->timeout = Seconds(0.05);
    EXPECT(fault_of([&] { sent->run(*gang.worlds[0]); }).kind == Fault::Kind::timeout);
    EXPECT(fault_of([&] { received->run(*gang.worlds[1]); }).kind == Fault::Kind::timeout);
  }
}

TEST(bytes_that_are_withdrawn_while_they_are_read_are_not_taken) {
  need_cross_memory();
  Ends ends;
  Values lent{1, 2, 3, 4}, copy(2);
  ends.lender.lend(std::as_bytes(std::span(lent)), std::nullopt);
  EXPECT(ends.borrower.copy(std::as_writable_bytes(std::span(copy))) && ends.borrower.take(16));
  EXPECT(copy == Values({1, 2}) && ends.borrower.offered() == 16);
  EXPECT(ends.borrower.copy(std::as_writable_bytes(std::span(copy))));
  ends.lender.withdraw();
  EXPECT(!ends.borrower.take(16) && ends.borrower.offered() == 0 && ends.lender.settle() == 16);
}

TEST(a_copier_that_was_bypassed_tries_both_ways_and_each_copies_any_alignment) {
  Copier copier;
  std::vector<std::byte> from(20 * KiB), to(21 * KiB);
  for (size_t at = 0; at < from.size(); ++at) from[at] = std::byte(at % 251 + 1);
  for (size_t offset = 0; offset < 70; ++offset) {
    EXPECT(!copier.wants_copies());
    copier.note_bypass(64 * MiB);
    EXPECT(copier.wants_copies());
    const Bytes part = Bytes(from).subspan(offset / 2);
    while (copier.wants_copies()) {
      std::ranges::fill(to, std::byte(0));
      copier.copy(part, &to[offset]);
      EXPECT(std::ranges::equal(part, std::span(to).subspan(offset, part.size())));
      EXPECT(size_t(std::ranges::count(to, std::byte(0))) == to.size() - part.size());
    }
  }
}

TEST(a_process_with_another_stamp_is_not_read) {
  need_cross_memory();
  uint64_t word = 7;
  Ends ends({uintptr_t(&word), 7});
  EXPECT(ends.lender.can_lend(Receipt::kCopied));
  const Values lent{1};
  uint64_t copy;
  ends.lender.lend(std::as_bytes(std::span(lent)), std::nullopt);
  word = 8;
  EXPECT(!ends.borrower.copy(buffer_of(copy)));
  EXPECT(ends.lender.settle() == 0 && !ends.lender.is_lending());
  EXPECT(!Ends({uintptr_t(&word), 7}).lender.can_lend(Receipt::kCopied));
}

TEST(a_loan_that_lies_outside_the_shared_file_is_refused) {
  const SharedArray array(64 * KiB);
  const Bytes bytes(array.data(), 64 * KiB);
  const auto honest = *SharedArray::find(bytes);
  auto past_the_file = honest, past_the_array = honest;
  past_the_file.array.size += uint64_t{1} << 40;
  past_the_array.start += 1;
  for (const auto& [place, viewed] :
       {std::pair(honest, true), {past_the_file, false}, {past_the_array, false}}) {
    Ends ends;
    ends.borrower.file = Fd(dup(place.file));
    ends.lender.lend(bytes, place);
    EXPECT(ends.borrower.view(bytes.size()).size() == (viewed ? bytes.size() : 0));
    EXPECT(ends.lender.can_lend(Receipt::kRefused) == !viewed);
  }
}

}  // namespace gangline
