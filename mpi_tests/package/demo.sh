#!/usr/bin/env bash
# scripts/demo ends with a check that passes.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

"$checkout/scripts/demo" | tee output
[[ $(tail -n 1 output) == "identical: "* ]] || fail "the demo's check did not pass"
