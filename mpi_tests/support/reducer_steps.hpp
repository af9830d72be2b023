#pragma once

#include <array>
#include <cstdint>
#include <distinit/collectives.hpp>
#include <memory>
#include <vector>

#include "gradients/gradient_reducer.hpp"
#include "support/job.hpp"

// The two exchanges that the step driver makes for a `GradientReducer`, for tests that use one
// alone.

namespace distinit::test {

inline void begin_together(detail::GradientReducer& reducer, void* stream) {
  std::array<std::uint64_t, 2> extremes{reducer.layout_hash(), ~reducer.layout_hash()};
  allreduce(job(), extremes, Op::max);
  reducer.begin(/*are_layouts_equal=*/extremes[0] == ~extremes[1], stream);
}

inline std::vector<std::shared_ptr<void>> finish_together(detail::GradientReducer& reducer,
                                                          void* stream) {
  std::array<int, 1> has_surprise{reducer.end_leaves() ? 1 : 0};
  allreduce(job(), has_surprise, Op::max);
  return reducer.finish(has_surprise[0] != 0, stream);
}

}  // namespace distinit::test
