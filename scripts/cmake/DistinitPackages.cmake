# `cpack` makes a tarball that runs from any folder and, where dpkg's tools are, a .deb.

set(CPACK_GENERATOR TGZ)
find_program(DISTINIT_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DISTINIT_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()

set(CPACK_PACKAGE_VENDOR "The distinit project")
set(CPACK_PACKAGE_CONTACT "The distinit project" CACHE STRING "The packages' maintainer")
string(TOLOWER distinit-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}
               CPACK_PACKAGE_FILE_NAME)
set(CPACK_PACKAGE_DESCRIPTION
    "A C++ library that gives each rank of an MPI job its GPUs, seed and threads, and sums
gradients in a fixed order; and a command that names the first step, tensor and
rank at which two runs differ.")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_STRIP_FILES ON)
# A source package would take in the build folder; `git archive` makes a better one.
set(CPACK_SOURCE_GENERATOR "")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
# The next minor version has another soname, so it cannot serve a package built against this one.
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY "=")
# The launcher and mpi.h, which no shared library brings along. `check` simulates hosts with `ip`.
if(MPI_CXX_LIBRARIES MATCHES "libmpich")
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "mpich, libmpich-dev")
else()
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "openmpi-bin, libopenmpi-dev")
endif()
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "iproute2, libdw1")

include(CPack)
