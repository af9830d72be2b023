#!/usr/bin/env bash
# check.sh COMMAND...: an example gives the same weights on 1 and 3 ranks, and others from another seed.
# Without a command, it does so for those that docs/examples/CMakeLists.txt builds against an install.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/../package/common.sh"

unset "${!DISTINIT_@}"

if (($# > 0)); then
  expect_same_bits "$@"
  exit
fi

cmake --install "$BUILD" --prefix "$scratch/prefix" >/dev/null
cp -r "$checkout/docs/examples" .
cmake -S examples -B built -DCMAKE_PREFIX_PATH="$scratch/prefix" --log-level WARNING
cmake --build built
expect_library_from prefix built/plain
expect_same_bits built/plain
if [[ -e $BUILD/bin/distinit-train ]]; then expect_same_bits built/with_libtorch; fi
