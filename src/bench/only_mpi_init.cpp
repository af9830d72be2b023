// The baseline of the start-up benchmark, which only starts and ends MPI.

#include <mpi.h>

int main() {
  MPI_Init(nullptr, nullptr);
  MPI_Finalize();
}
