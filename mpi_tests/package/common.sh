#!/usr/bin/env bash
# Sourced by the package tests: moves to a scratch folder outside the checkout, and gives helpers.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp -r "$checkout/mpi_tests/package/consumer" .

export CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=2
# Lets ccache serve the next run, whose scratch folder has another name.
export CCACHE_BASEDIR=$scratch CCACHE_NOHASHDIR=1
export OMPI_MCA_pml=ob1 OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

skip() {
  echo "skipped: $*"
  exit 77
}

launch() { "$BUILD/mpi_tests/bin/launch" "$@"; }

# Makes FOLDER a git repository of the sources as they are now, committed or not.
make_repository() {
  git init --quiet --initial-branch main "$1"
  tar -C "$checkout" --exclude ./build --exclude ./.git -cf - . | tar -C "$1" -xf -
  git -C "$1" add --all
  git -C "$1" -c user.name=test -c user.email=test@localhost commit --quiet --message Snapshot
}

# COMMAND gives the same weights on 1 and 3 ranks, and others from another seed.
expect_same_bits() {
  local one three other
  one=$(launch 1 "$@" --seed 1 | tail -n 1)
  three=$(launch 3 "$@" --seed 1 | tail -n 1)
  other=$(launch 1 "$@" --seed 2 | tail -n 1)
  [[ $one =~ ^weights\ [0-9a-f]{32}$ ]] || fail "$1 printed '$one'"
  [[ $one == "$three" ]] || fail "$1 gave $one on 1 rank and $three on 3"
  [[ $one != "$other" ]] || fail "$1 ignores its seed"
}

# PROGRAM loads the library from under FOLDER, and not from the build tree.
expect_library_from() {
  local path
  path=$(ldd "$2" | awk '$1 ~ /^libdistinit\.so/ { print $3 }')
  [[ $(realpath "$path") == "$(realpath "$1")"/* ]] || fail "$2 loads '$path'"
}

# Prints "FILE: ENTRY" for each entry in the run path of each program and library under the FOLDERs.
run_path_entries() {
  local file
  find "$@" -name CMakeFiles -prune -o -type f \( -executable -o -name '*.so*' \) -print |
    while read -r file; do
      { readelf --dynamic "$file" 2>/dev/null || true; } |
        sed -nE 's/.*\((RPATH|RUNPATH)\).*\[(.*)\]$/\2/p' | tr : '\n' |
        while read -r entry; do echo "$file: $entry"; done
    done
}

# An empty or relative entry makes the loader search the current directory.
expect_absolute_run_paths() {
  local entries
  entries=$(run_path_entries "$@")
  [[ -n $entries ]] || fail "nothing under $* has a run path"
  if grep -vE ': (/|[$]ORIGIN)' <<<"$entries"; then
    fail "these run paths have an empty or relative entry"
  fi
}

# The commands in PREFIX/bin run, with the library beside them.
expect_working_commands() {
  local program
  for program in "$BUILD"/bin/distinit*; do expect_library_from "$1" "$1/bin/${program##*/}"; done
  [[ $("$1/bin/distinit" --version) == "distinit "[0-9]* ]] || fail "no version"
  [[ $(launch 2 "$1/bin/distinit" info --json --seed 7) =~ \"seed\":\ ?\"8\" ]] ||
    fail "distinit info does not show rank 1's seed"
  if [[ -e $BUILD/bin/distinit-train ]]; then
    expect_same_bits "$1/bin/distinit-train" --data "$checkout/docs/own-loop.md" --steps 2
  fi
}

# Builds the consumer in FOLDER, with these further arguments of cmake.
build_consumer() {
  cmake -S consumer -B "$@" --log-level WARNING
  cmake --build "$1"
}
