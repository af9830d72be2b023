#!/usr/bin/env bash
# check.sh PART [PYTHON]: what was written against a release, or stored by it, works with this build.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/../package/common.sh"

cp -r "$checkout/mpi_tests/released/0.1.0" release
cp -r "$checkout/mpi_tests/released/0.2.0" adapters
unset "${!DISTINIT_@}"

# prints_as_released EXPECTED RANKS COMMAND...: a job that fails ends the test.
prints_as_released() {
  launch "${@:2}" >printed || fail "${*:3} failed on $2 ranks"
  diff "$1.$2.txt" printed
}

# expect_as_released EXPECTED COMMAND...
expect_as_released() {
  local ranks
  for ranks in 1 3; do
    prints_as_released "$1" $ranks "${@:2}" || fail "${*:2} prints something else on $ranks ranks"
  done
}

# Makes the changes that the changelog of 0.3 asks for in these programs: they rely on zeros for an
# unused parameter, and seed one leaf twice on purpose.
upgrade_torch_programs() {
  sed -i -e 's/leaves=sampler,/& unused="zeros",/' -e 's/seed_leaf(dist, 1, 2/&, stream=""/' \
    release/with_torch.py
  sed -i 's/seed_leaf(dist, 1, 2/seed_leaf_in_stream(dist, 1, 2, ""/' release/with_libtorch.cpp
}

# Installs this build, and builds the release's project with these further arguments of cmake.
build_against_install() {
  cmake --install "$BUILD" --prefix "$scratch/prefix" >/dev/null
  cmake -S release -B release/built -DCMAKE_PREFIX_PATH="$scratch/prefix" --log-level WARNING "$@"
  cmake --build release/built
}

# expect_diff STATUS FLAG...: compares the stored trace with that of a run with these flags.
expect_diff() {
  local status=0
  launch 1 release/built/plain flags --trace fresh "${@:2}" >/dev/null
  prefix/bin/distinit diff release/trace.jsonl fresh || status=$?
  ((status == $1)) || fail "distinit diff ended with status $status instead of $1"
}

check_plain() {
  build_against_install
  expect_library_from prefix release/built/plain
  expect_as_released release/expected/plain release/built/plain options
  local start
  for start in comm flags; do
    prints_as_released release/expected/plain 3 release/built/plain $start ||
      fail "dist_init from $start differs"
  done
  if prints_as_released release/expected/plain 1 release/built/plain flags --seed 43 >/dev/null; then
    fail "another seed prints the same"
  fi
  expect_diff 0
  expect_diff 1 --seed 43
}

check_libtorch() {
  upgrade_torch_programs
  build_against_install -DWITH_LIBTORCH=ON
  expect_library_from prefix release/built/with_libtorch
  expect_as_released release/expected/with_libtorch release/built/with_libtorch
}

check_numpy() { expect_as_released release/expected/with_numpy "$1" release/with_numpy.py; }

# Without a hash seed each rank would restart, and import PyTorch twice.
check_torch() {
  upgrade_torch_programs
  PYTHONHASHSEED=0 expect_as_released release/expected/with_torch "$1" release/with_torch.py
}

# Prints what follows the header of a safetensors file, whose first 8 bytes are its length.
tensors_in() { tail -c "+$(($(od -An -N8 -tu8 "$1") + 9))" "$1"; }

# LibTorch's kernels differ among processors, so only the stored step has known bits.
check_checkpoint() {
  gunzip release/checkpoint.safetensors.gz
  local stored=release/checkpoint.safetensors weights
  local resume=("$BUILD/bin/distinit-train" --data release/text.txt --gpus none --resume "$stored")
  weights=$(launch 1 "${resume[@]}" --steps 2 --checkpoint again | tail -n 1)
  [[ $weights == "$(<release/expected/checkpoint.txt)" ]] || fail "the checkpoint gave '$weights'"
  # The header has gained the manifest.
  cmp <(tensors_in "$stored") <(tensors_in again) || fail "the checkpoint changed by being loaded and saved"
  launch 2 "${resume[@]}" --steps 3 | tail -n 1 >further
  [[ $(<further) == weights\ * && $(<further) != "$weights" ]] || fail "training did not go on"
}

check_resume() {
  PYTHONHASHSEED=0 launch 2 "$1" adapters/resume.py adapters/stored | grep ^weights >printed
  diff adapters/expected.txt printed || fail "what 0.2.0 stored resumes to other weights"
  # A run that starts afresh ends with the same weights, but stores its second step.
  local file
  for file in loader.json checkpoint-2 lightning.ckpt; do
    [[ ! -e stored/$file ]] || fail "$file was not resumed from"
  done
}

"check_$1" "${@:2}"
