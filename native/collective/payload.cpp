#include "collective/payload.hpp"

#include <cstring>

namespace gangline {
namespace {

size_t total_size(std::span<const Piece> pieces) {
  size_t total = 0;
  for (const Piece& piece : pieces) total += piece.size;
  return total;
}

}  // namespace

HostPayload::HostPayload(Communicator& lane, std::span<const Piece> pieces)
    : Payload(total_size(pieces)), lane_(lane), pieces_(pieces) {}

// Visits the parts of pieces that make up the next `bytes`, each with its offset among them.
template <class Visit>
void HostPayload::walk(Cursor& cursor, size_t bytes, Visit visit) {
  for (size_t done = 0; done < bytes;) {
    const Piece& piece = pieces_[cursor.piece];
    const size_t length = std::min(piece.size - cursor.offset, bytes - done);
    if (length > 0) {
      visit(Piece{piece.source ? piece.source + cursor.offset : nullptr,
                  piece.target ? piece.target + cursor.offset : nullptr, length},
            done);
    }
    done += length;
    cursor.offset += length;
    if (cursor.offset == piece.size) cursor = {cursor.piece + 1, 0};
  }
}

Buffer HostPayload::open(size_t chunk) {
  const size_t bytes = size_of(chunk);
  std::byte* data = nullptr;
  walk(opened_, bytes, [&](Piece part, size_t offset) {
    if (part.size == bytes) {
      data = part.target ? part.target : const_cast<std::byte*>(part.source);
    } else if (offset == 0) {
      data = lane_.scratch(kEvenChunk + chunk % 2, bytes).data();
    }
    if (part.source && part.source != data + offset)
      std::memcpy(data + offset, part.source, part.size);
  });
  return {data, bytes};
}

void HostPayload::close(size_t chunk) {
  const size_t bytes = size_of(chunk);
  walk(closed_, bytes, [&](Piece part, size_t offset) {
    if (part.size == bytes || !part.target) return;
    std::memcpy(part.target, &lane_.scratch(kEvenChunk + chunk % 2, bytes)[offset], part.size);
  });
}

}  // namespace gangline
