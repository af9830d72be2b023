# Finds what the build needs. Nothing is downloaded: clusters are often offline.

set(MPI_CXX_SKIP_MPICXX ON)
include(DistinitLauncher)
set(launcher_was_named "${MPIEXEC_EXECUTABLE}")
find_package(MPI 3.1 REQUIRED COMPONENTS CXX)
if(NOT launcher_was_named)
  distinit_use_launcher_of("${MPI_CXX_COMPILER}")
endif()
find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DISTINIT_HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.1)
find_path(DISTINIT_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# Only PMIx's header is used: the library is the one that MPI has loaded.
pkg_check_modules(DISTINIT_PMIX QUIET pmix)
find_path(DISTINIT_PMIX_INCLUDE_DIR pmix.h HINTS ${DISTINIT_PMIX_INCLUDE_DIRS})
if(NOT DISTINIT_PMIX_INCLUDE_DIR)
  message(STATUS "distinit: no pmix.h, so a start-up time-out will not name the missing ranks")
endif()

target_link_libraries(distinit_internal INTERFACE fmt::fmt nlohmann_json::nlohmann_json
                                                  Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(distinit_internal SYSTEM INTERFACE ${DISTINIT_XXHASH_INCLUDE_DIR})

if(DISTINIT_PROGRAMS)
  find_package(CLI11 2.1 REQUIRED)
endif()

if(DISTINIT_TORCH STREQUAL AUTO)
  find_package(Torch QUIET)
elseif(DISTINIT_TORCH)
  find_package(Torch REQUIRED)
endif()
if(DISTINIT_TORCH AND Torch_FOUND)
  set(DISTINIT_HAS_TORCH ON)
  message(STATUS "distinit: using LibTorch ${Torch_VERSION}")
elseif(DISTINIT_PROGRAMS)
  message(STATUS "distinit: no LibTorch, so distinit-train is left out")
endif()
