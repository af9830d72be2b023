#!/usr/bin/env bash
# `cmake --install`, moved afterwards, serves find_package, pkg-config and the commands.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

cmake --install "$BUILD" --prefix "$scratch/first" >/dev/null
prefix=$scratch/moved
mv first "$prefix"
if grep -rlF -e "$checkout/include" -e "$checkout/src" -e "$scratch/first" \
  "$prefix/$LIBDIR/cmake" "$prefix/$LIBDIR/pkgconfig"; then
  fail "these files name the checkout or the first prefix"
fi
expect_absolute_run_paths "$prefix"
if run_path_entries "$prefix" | grep -F ": $BUILD/"; then
  fail "these run paths name the build tree"
fi
expect_working_commands "$prefix"

build_consumer by-cmake -DCMAKE_PREFIX_PATH="$prefix"
expect_library_from "$prefix" by-cmake/fit
expect_same_bits by-cmake/fit

read -ra flags < <(PKG_CONFIG_PATH=$prefix/$LIBDIR/pkgconfig pkg-config --cflags --libs distinit)
"$CXX" -std=c++20 consumer/fit.cpp "${flags[@]}" -o by-pkg-config
expect_library_from "$prefix" by-pkg-config
"$prefix/bin/distinit" check --layouts 1,2 -- ./by-pkg-config --seed 1

version=$("$prefix/bin/distinit" --version)
version=${version#distinit }
readelf --dynamic by-pkg-config | grep -F "[libdistinit.so.${version%.*}]" >/dev/null ||
  fail "a program does not ask for the library of its minor version"
