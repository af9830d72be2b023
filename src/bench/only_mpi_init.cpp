#include <mpi.h>

int main() {
  MPI_Init(nullptr, nullptr);
  MPI_Finalize();
}
