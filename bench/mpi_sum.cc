// mpirun -n 2 ddp-mpi-sum BYTES...: prints the seconds of an all-reduce of each size.

#include <mpi.h>

#include <iostream>

#include "bench/sum_timing.h"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int i = 1; i < argc; ++i) {
    const int bytes = std::atoi(argv[i]);
    std::vector<float> values(bytes / sizeof(float));
    const double seconds = ddp::SecondsForSum(bytes, [&] {
      MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT,
                    MPI_SUM, MPI_COMM_WORLD);
    });
    if (rank == 0) std::cout << seconds << '\n';
  }
  MPI_Finalize();
}
