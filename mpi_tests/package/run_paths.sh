#!/usr/bin/env bash
# No program or library in the build tree looks for libraries in the current directory.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

folders=("$BUILD"/{bin,lib,mpi_tests/{bin,mocks}})
if [[ -d $BUILD/python ]]; then folders+=("$BUILD/python"); fi
expect_absolute_run_paths "${folders[@]}"

# Every program needs this library, so the loader would try this file if it searched here.
echo "not a library" >libstdc++.so.6
"$BUILD/bin/distinit" --version
