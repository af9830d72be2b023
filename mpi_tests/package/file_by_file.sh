#!/usr/bin/env bash
# Without a preset, each file is compiled by itself. A unity build would hide a missing include.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

cmake -S "$checkout" -B plain -DCMAKE_BUILD_TYPE=None -DMPI_CXX_COMPILER="$MPI_CXX" \
  -DDISTINIT_CUDA_ARCHITECTURES=80 --log-level WARNING
cmake --build plain -- -k 0
expect_working_commands plain
