#!/usr/bin/env bash
# CPack's tarball and .deb each run a job. dpkg installs onto overlays that only this test sees.
# shellcheck source=mpi_tests/package/common.sh
source "$(dirname "$0")/common.sh"

overlay() {
  mkdir -p "layers/$1/upper" "layers/$1/work"
  mount -t overlay overlay "$1" \
    -o "lowerdir=$1,upperdir=$scratch/layers/$1/upper,workdir=$scratch/layers/$1/work"
}

test_deb() {
  mkdir layers
  mount -t tmpfs tmpfs layers
  trap 'umount --lazy "$scratch/layers"; rm -rf "$scratch"' EXIT
  local folder
  for folder in /usr /etc /var; do overlay $folder || skip "this machine cannot mount overlays"; done

  dpkg --install "$1"
  expect_working_commands /usr
  build_consumer against-deb
  expect_library_from /usr against-deb/fit
  expect_same_bits against-deb/fit
  dpkg --purge distinit
  [[ ! -e /usr/bin/distinit && ! -e /usr/include/distinit ]] || fail "files were left behind"
}

if [[ ${1:-} == --in-namespace ]]; then
  test_deb "$2"
  exit
fi

cpack --config "$BUILD/CPackConfig.cmake" -B "$scratch/packages"
mkdir unpacked
tar -C unpacked --strip-components 1 -xf packages/distinit-*.tar.gz
expect_working_commands "$scratch/unpacked"

debs=("$scratch"/packages/distinit_*.deb)
[[ -e ${debs[0]} ]] || skip "the tarball works, but a .deb needs dpkg-dev"
[[ $(dpkg-deb --field "${debs[0]}" Depends) == *libstdc++* ]] || fail "the .deb names no library"
dpkg-deb --info "${debs[0]}" shlibs | grep -Ex 'libdistinit ([0-9]+\.[0-9]+) distinit \(= \1\.[0-9]+\)' ||
  fail "the .deb offers its library under another version"
unshare --mount true || skip "the tarball works, but only root can install the .deb"
unshare --mount --propagation private "$checkout/mpi_tests/package/packaged.sh" --in-namespace \
  "${debs[0]}"
