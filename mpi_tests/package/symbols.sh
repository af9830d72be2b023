#!/usr/bin/env bash
# symbols.sh PROGRAM LIBRARY...: checks what the libraries export. PROGRAM uses only the public API.
set -euo pipefail

fail() {
  echo "symbols: $1" >&2
  exit 1
}

mapfile -t libraries < <(printf '%s\n' "${@:2}" | grep .)
exports=$(nm --dynamic --demangle --defined-only --with-symbol-versions "${libraries[@]}")
public=$(grep '@DISTINIT_[0-9]' <<<"$exports")
grep -q 'distinit::dist_init' <<<"$public" || fail "dist_init is not exported"
grep -q 'distinit::detail::.*@DISTINIT_PRIVATE' <<<"$exports" || fail "nothing is private"

internals=$(grep -c 'distinit::detail::' <<<"$public")
((internals <= 40)) || fail "$internals internal symbols stand outside DISTINIT_PRIVATE; 40 may"

# MPI's communicator is an argument of dist_init, and NCCL's and CUDA's types of distinit::cuda.
if grep -E 'fmt::|nlohmann|hwloc|CLI::|XXH|pmix_(info|proc|value|pdata)' <<<"$exports" ||
  grep -E 'distinit::detail::.*(ompi_|CUstream|cudaError|nccl[A-Z])' <<<"$exports"; then
  fail "these exported symbols have another library's types"
fi
if grep -E '^[0-9a-f]+ [^A] ' <<<"$exports" | grep -vE 'distinit(::|_cuda_plugin)'; then
  fail "these exported symbols are not distinit's"
fi
if nm --dynamic --demangle --undefined-only --with-symbol-versions "$1" | grep DISTINIT_PRIVATE; then
  fail "the public headers need these private symbols"
fi
while read -r name; do
  grep -q "distinit::detail::$name(" <<<"$public" || fail "the public headers need detail::$name"
done < <(sed -nE 's/^Work (\w+)\(.*/\1/p' "$(dirname "$0")/../../include/distinit/detail/core.hpp")
echo "$internals internal symbols stand outside DISTINIT_PRIVATE"
