#!/usr/bin/env bash
# FetchContent and add_subdirectory build the library alone, here without CUDA and LibTorch.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

make_repository repository
options=(-DDISTINIT_CUDA=OFF -DDISTINIT_TORCH=OFF -DMPI_CXX_COMPILER="$MPI_CXX"
  -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON -DCMAKE_DISABLE_FIND_PACKAGE_Catch2=ON
  --no-warn-unused-cli)

# The build in FOLDER compiles only the library, and leaves the user's choices alone.
expect_only_the_library() {
  local targets
  targets=$(ninja -C "$1" -t targets all | grep -oP '\w+(?=\.dir/.*\.o:)' | sort -u | xargs)
  # On x86-64, the kernels of the option `portable` are part of the library.
  [[ ${targets/ distinit_portable/} == "distinit fit" ]] || fail "$1 compiles: $targets"
  grep -qx 'CMAKE_BUILD_TYPE:STRING=' "$1/CMakeCache.txt" || fail "the build type was changed"
}

build_consumer fetched -DFROM_GIT="file://$scratch/repository" "${options[@]}" \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=40
expect_only_the_library fetched
expect_library_from fetched fetched/fit
expect_same_bits fetched/fit
cmake --install fetched --prefix prefix
[[ $(find prefix -type f) == prefix/bin/fit ]] || fail "distinit installed files of its own"

# FetchContent ends in add_subdirectory, so a second build would show nothing more.
cmake -S consumer -B added -DFROM_FOLDER="$scratch/repository" "${options[@]}" --log-level WARNING
expect_only_the_library added
