#!/usr/bin/env bash
# `check` gets the launcher of the MPI that MPI_CXX_COMPILER names, and not the first on PATH.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

# A second MPI, named as Debian names them.
mkdir bin
printf '#!/bin/sh\nexec "%s" "$@"\n' "$MPI_CXX" >bin/mpicxx.other
touch bin/mpiexec.other
chmod +x bin/*

# Configuring with these further arguments gives `check` this LAUNCHER.
expect_launcher() {
  PATH=$PATH:$scratch/bin cmake -S "$checkout" -B build -DDISTINIT_CUDA=OFF -DDISTINIT_TORCH=OFF \
    --log-level WARNING "${@:2}" >/dev/null
  local found
  found=$(grep -m 1 -oP 'DISTINIT_BUILT_WITH_MPIRUN=\W*?\K/[^\\"]+' build/build.ninja)
  [[ $found == "$1" ]] || fail "${*:2} gives the launcher $found"
}

expect_launcher "$scratch/bin/mpiexec.other" -DMPI_CXX_COMPILER=mpicxx.other
expect_launcher /bin/true -DMPIEXEC_EXECUTABLE=/bin/true
