// Splits the ranks into jobs of two, and prints each rank's GPU.

#include <fmt/format.h>

#include <distinit/context.hpp>

int main() {  // NOLINT(bugprone-exception-escape): distinit reports it.
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm pair = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &pair);
  const distinit::Context& dist = distinit::dist_init({.seed = 1}, pair);
  fmt::print("rank={} gpu={} warnings={}\n", rank, dist.gpus().at(0).uuid, dist.warnings().size());
  MPI_Finalize();
}
