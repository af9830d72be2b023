// plain_mpi [VARIABLE...]: an MPI program that knows nothing of distinit. Each rank prints the sum
// of all ranks' numbers, and those variables.

#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <string>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int sum = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  std::string line = "rank=" + std::to_string(rank) + " sum=" + std::to_string(sum);
  for (int i = 1; i < argc; ++i) {
    const char* const value = std::getenv(argv[i]);
    line.append(" ").append(argv[i]).append("=").append(value != nullptr ? value : "unset");
  }
  std::fputs((line + '\n').c_str(), stdout);
  MPI_Finalize();
}
