#pragma once

#include <distinit/context.hpp>

#include "bench/race.hpp"

namespace distinit::bench {

/// The time of the slowest rank, from a common start, for one of `repeats` calls.
double job_seconds(const auto& work, int repeats = 1) {
  const MPI_Comm comm = dist_init().comm();
  MPI_Barrier(comm);
  double seconds = seconds_of([&] {
    for (int i = 0; i < repeats; ++i) work();
  });
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, comm);
  return seconds / repeats;
}

}  // namespace distinit::bench
