#!/usr/bin/env bash
# A program whose libstdc++ types have other layouts fails to link, with a message that says why.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

cat >start.cpp <<'END'
#include <distinit/context.hpp>
int main() { return static_cast<int>(distinit::dist_init().cpus().size()); }
END
build() {
  "$MPI_CXX" -std=c++20 -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX -I"$checkout/include" start.cpp \
    -L"$BUILD/lib" -ldistinit -Wl,--allow-shlib-undefined "$@"
}

build
for setting in GLIBCXX_USE_CXX11_ABI=0 GLIBCXX_DEBUG; do
  if build "-D_$setting" 2>errors; then fail "a program with _$setting links"; fi
  grep -q "needs_distinit_built_with_${setting/=/_}" errors || fail "$(cat errors)"
done
