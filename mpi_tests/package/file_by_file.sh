#!/usr/bin/env bash
# Users compile each file by itself. The dev preset is a unity build, which hides a missing include.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

cmake -S "$checkout" -B plain -DCMAKE_BUILD_TYPE=None -DMPI_CXX_COMPILER="$MPI_CXX" \
  -DDISTINIT_CUDA_ARCHITECTURES=80 --log-level WARNING
cmake --build plain -- -k 0
expect_working_commands plain
