// Runs a collective: turns the call's arrays into payloads, and hands them to an algorithm.
#pragma once

#include "collective/context.hpp"
#include "collective/payload.hpp"

namespace gangline {

void run_collective(Context&, Call&);

// The calls whose members may give arrays of different lengths (gathers.cpp).
void all_gather(Context&, Call&);
void gather(Context&, Call&);
void scatter(Context&, Call&);
void all_to_all(Context&, Call&);

// Adds a new, contiguous array to the call's results. It needs no GIL unless it is on a GPU.
const View& allocate(Call&, Dtype, std::span<const int64_t> shape);

// The same, for `rows` rows like those of `model`.
const View& allocate_rows(Call&, const View& model, int64_t rows);

}  // namespace gangline
