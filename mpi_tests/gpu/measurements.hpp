#pragma once

#include <distinit/context.hpp>

// The commands of gpu_probe that only a real GPU can answer.

namespace distinit::test {

void compare_random_values(const Context& dist);
void measure_add_kernel(const Context& dist);
void measure_allreduce(const Context& dist);
/// Those of one sum of 1 GiB, which only the mocks count.
void count_sum_calls(const Context& dist);

}  // namespace distinit::test
