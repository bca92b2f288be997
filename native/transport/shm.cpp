// A link through shared memory: one single-writer, single-reader pipe in each direction.
//
// A segment is a control area, then the two pipes. Each pipe is mapped twice in a row, so that any
// run of its bytes is contiguous and can be reduced where it lies.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "transport/copier.hpp"
#include "transport/link.hpp"

namespace gangline {
namespace {

constexpr size_t kControlSize = 64 * KiB;  // a whole number of pages on every system
constexpr size_t kBurst = 64 * KiB;        // published at once, so that the peer starts early
constexpr size_t kUnreported = 2 * KiB;    // read without telling the writer
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW;

// A side sets its `sleeps` and then looks at the other's counter; the other moves its counter and
// then looks at `sleeps`. All four are sequentially consistent, so a wake-up cannot be lost.
struct Side {
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> read;
  alignas(128) std::atomic<uint8_t> sleeps;  // Wants
};

}  // namespace

class Mapping {
 public:
  explicit Mapping(size_t pipe_size) : capacity(pipe_size) {
    base_ = map(nullptr, span(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(base_, span()); }

  void fill(int fd) {
    auto place = [fd](std::byte* at, size_t size, size_t offset) {
      map(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, offset);
    };
    place(base_, kControlSize, 0);
    for (int copy = 0; copy < 4; ++copy) {
      place(pipe(0) + copy * capacity, capacity, kControlSize + copy / 2 * capacity);
    }
  }

  Side& side(int index) const { return reinterpret_cast<Side*>(base_)[index]; }
  std::byte* pipe(int index) const { return base_ + kControlSize + 2 * index * capacity; }

  const size_t capacity;

 private:
  size_t span() const { return kControlSize + 4 * capacity; }

  static std::byte* map(void* at, size_t size, int protection, int flags, int fd, size_t offset) {
    void* result = mmap(at, size, protection, flags, fd, offset);
    checked(result == MAP_FAILED ? -1 : 0, "mmap");
    return static_cast<std::byte*>(result);
  }

  std::byte* base_;
};

namespace {

class SharedLink final : public Link {
 public:
  SharedLink(Fd socket, std::shared_ptr<Mapping> mapping, bool dialled)
      : socket_(std::move(socket)),
        mapping_(std::move(mapping)),
        capacity_(mapping_->capacity),
        mine_(mapping_->side(dialled)),
        theirs_(mapping_->side(!dialled)),
        outbound_(mapping_->pipe(dialled)),
        inbound_(mapping_->pipe(!dialled)) {}

  size_t send(Bytes head, Bytes body) override {
    if (gone_) throw std::system_error(EPIPE, std::generic_category());
    const size_t wanted = head.size() + std::min(body.size(), kBurst);
    if (room() < wanted) peer_read_ = theirs_.read;
    const size_t size = std::min(wanted, room());
    if (size == 0) return 0;
    const size_t of_head = std::min(size, head.size());
    std::byte* at = outbound_ + written_ % capacity_;
    copier_.copy(std::copy_n(head.data(), of_head, at), body.first(size - of_head));
    mine_.written = written_ += size;
    wake(kBytes);
    return size;
  }

  size_t receive(Buffer head, Buffer body) override {
    const Bytes arrived = peek(head.size() + body.size());
    if (arrived.empty()) return 0;
    const size_t of_head = std::min(arrived.size(), head.size());
    std::ranges::copy(arrived.first(of_head), head.data());
    std::ranges::copy(arrived.subspan(of_head), body.data());
    consume(arrived.size());
    return arrived.size();
  }

  Bytes peek(size_t most) override {
    // A small message's lines then cross from the writer's core together with the counter's line,
    // and not after it.
    const std::byte* next = inbound_ + read_ % capacity_;
    __builtin_prefetch(next);
    __builtin_prefetch(next + 64);
    const size_t size = std::min({theirs_.written - read_, most, kBurst});
    // What a peer wrote before it closed is still good.
    if (gone_ && size < std::min(most, kBurst)) {
      throw std::system_error(ECONNRESET, std::generic_category());
    }
    return {next, size};
  }

  void consume(size_t size) override {
    // The writer needs to hear of room only when the pipe is nearly full, and by then this side has
    // far more than kUnreported left to read.
    if ((read_ += size) - reported_ < kUnreported) return;
    mine_.read = reported_ = read_;
    wake(kRoom);
  }

  bool before_sleep(uint8_t wants, pollfd& entry) override {
    entry = {socket_.get(), POLLIN, 0};
    mine_.sleeps = wants;
    peer_read_ = theirs_.read;
    return !(wants & kBytes && theirs_.written != read_) && !(wants & kRoom && room() > 0);
  }

  void after_sleep(const pollfd& entry) override {
    mine_.sleeps = 0;
    if (!entry.revents) return;
    char rings[64];
    const ssize_t result = recv(socket_.get(), rings, sizeof rings, MSG_DONTWAIT);
    gone_ |= result == 0 || (result < 0 && errno == ECONNRESET);
  }

 private:
  size_t room() const { return capacity_ - (written_ - peer_read_); }

  void wake(Wants what) {
    if (theirs_.sleeps & what && theirs_.sleeps.exchange(0)) {
      ::send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  }

  Fd socket_;
  std::shared_ptr<Mapping> mapping_;
  const size_t capacity_;
  Side& mine_;
  Side& theirs_;
  std::byte* const outbound_;
  const std::byte* const inbound_;
  uint64_t written_ = 0, read_ = 0, reported_ = 0, peer_read_ = 0;
  Copier copier_;
  bool gone_ = false;
};

}  // namespace

Fd make_segment(size_t capacity) {
  Fd segment(checked(memfd_create("gangline", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  checked(fallocate(segment.get(), 0, 0, kControlSize + 2 * capacity), "fallocate");
  checked(fcntl(segment.get(), F_ADD_SEALS, kSeals), "seal");
  return segment;
}

std::shared_ptr<Mapping> map_segment(const Fd& segment) {
  struct stat status;
  checked(fstat(segment.get(), &status), "fstat");
  const size_t size = status.st_size;
  const int seals = checked(fcntl(segment.get(), F_GET_SEALS), "seals");
  if ((seals & kSeals) != kSeals || size <= kControlSize || (size - kControlSize) % (2 * kBurst)) {
    throw std::system_error(EINVAL, std::generic_category(), "not a segment");
  }
  auto mapping = std::make_shared<Mapping>((size - kControlSize) / 2);
  mapping->fill(segment.get());
  return mapping;
}

std::unique_ptr<Link> shared_link(Fd socket, std::shared_ptr<Mapping> mapping, bool dialled) {
  return std::make_unique<SharedLink>(std::move(socket), std::move(mapping), dialled);
}

}  // namespace gangline
