#include "collective/schedule.hpp"

#include <sys/mman.h>

#include "collective/algorithms.hpp"
#include "collective/windows.hpp"

namespace gangline {
namespace {

// Huge pages make a large result much cheaper to fill, and numpy asks for them in the same way.
std::byte* allocate_on_host(size_t size) {
  auto* data = static_cast<std::byte*>(std::malloc(std::max<size_t>(size, 1)));
  if (!data) throw std::bad_alloc();
  if (size >= 4 * MiB) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(data) % (64 * KiB);
    madvise(data + skipped, size - skipped, MADV_HUGEPAGE);
  }
  return data;
}

// A reducer works on one dtype, so the arrays of each dtype form a payload of their own.
void run_reduction(Context& context, Call& call) {
  if (call.inputs.empty()) return agree(context);
  ArenaVector<Piece> pieces(&call.arena);
  pieces.reserve(call.inputs.size());
  uint32_t done = 0;  // a bit for each dtype
  for (size_t first = 0; first < call.inputs.size(); ++first) {
    const Dtype dtype = call.inputs[first].dtype;
    if (std::exchange(done, done | 1 << int(dtype)) & 1 << int(dtype)) continue;
    pieces.clear();
    for (size_t i = first; i < call.inputs.size(); ++i) {
      const View& input = call.inputs[i];
      const View* output = call.outputs.empty() ? nullptr : &call.outputs[i];
      if (input.dtype == dtype) pieces.push_back({&input, output, 0, input.size});
    }
    const Reducer& reducer = reducer_for(dtype, call.op);
    if (call.kind == Kind::reduce) {
      ArrayPayload payload(context.operand(pieces));
      reduce(context, payload, reducer, call.root);
    } else if (all_reduce_in_windows(context, call, context.operand(pieces), dtype)) {
      continue;
    } else if (call.compress && dtype == Dtype::f32) {
      // The mean of float32 travels as a sum, and bfloat16 has the range for that.
      const Reducer& compressed = reducer_for(Dtype::bf16, call.op == Op::mean ? Op::sum : call.op);
      all_reduce(context, context.operand(pieces), reducer, &compressed);
    } else {
      all_reduce(context, context.operand(pieces), reducer);
    }
  }
}

// The arrays go end to end, with the widest elements first. Then no element straddles two chunks,
// which a strided view could not copy.
void run_broadcast(Context& context, Call& call) {
  ArenaVector<Piece> pieces(&call.arena);
  for (const View& input : call.inputs) pieces.push_back(reading(input));
  for (const View& output : call.outputs) pieces.push_back(writing(output));
  if (pieces.size() > 1) {
    std::ranges::stable_sort(pieces, std::greater(), [](const Piece& piece) {
      return item_size((piece.source ? piece.source : piece.target)->dtype);
    });
  }
  ArrayPayload payload(context.operand(pieces));
  broadcast(context, payload, call.root);
}

void run_reduce_scatter(Context& context, Call& call) {
  const View& own = call.inputs[call.inputs_by_rank ? context.rank : 0];
  auto start_of = [&](int rank) { return first_row(own.rows(), rank, context.size); };
  auto part = [&](int rank) {
    if (call.inputs_by_rank) return reading(call.inputs[rank]);
    const size_t row = own.row_size();
    return Piece{&own, nullptr, start_of(rank) * row, (start_of(rank + 1) - start_of(rank)) * row};
  };
  const View& result =
      call.has_out ? call.outputs[0]
      : call.inputs_by_rank
          ? allocate(call, own.dtype, own.shape)
          : allocate_rows(call, own, start_of(context.rank + 1) - start_of(context.rank));
  if (context.size == 1) return context.copy(part(0), writing(result));

  ArenaVector<Operand> inputs(&call.arena);
  inputs.reserve(context.size);
  for (int rank = 0; rank < context.size; ++rank) inputs.push_back(context.operand(part(rank)));
  reduce_scatter(context, inputs, context.operand(writing(result)),
                 reducer_for(own.dtype, call.op));
}

}  // namespace

void run_collective(Context& context, Call& call) {
  switch (call.kind) {
    case Kind::all_reduce:
    case Kind::reduce:
      return run_reduction(context, call);
    case Kind::broadcast:
      return run_broadcast(context, call);
    case Kind::all_gather:
      return all_gather(context, call);
    case Kind::gather:
      return gather(context, call);
    case Kind::scatter:
      return scatter(context, call);
    case Kind::reduce_scatter:
      return run_reduce_scatter(context, call);
    case Kind::all_to_all:
      return all_to_all(context, call);
    default:
      return agree(context);
  }
}

const View& allocate(Call& call, Dtype dtype, std::span<const int64_t> shape) {
  Result& result = call.results.emplace_back(Result{{call.arena, nullptr, dtype, shape}, nullptr});
  if (!call.device) result.memory.reset(allocate_on_host(result.view.size));
  result.view.data = call.device ? call.device->allocate(result.view) : result.memory.get();
  if (call.device) call.device->await_ready();  // the memory's last user may still be at work
  return result.view;
}

const View& allocate_rows(Call& call, const View& model, int64_t rows) {
  std::array<int64_t, kMostAxes> shape;
  shape[0] = rows;
  std::ranges::copy(model.row_shape(), shape.begin() + 1);
  return allocate(call, model.dtype, {shape.data(), 1 + model.row_shape().size()});
}

}  // namespace gangline
