cmake_minimum_required(VERSION 3.22)
project(
  distinit
  VERSION 0.3.0
  DESCRIPTION "Start-up for MPI training jobs that give the same bits on any number of ranks"
  LANGUAGES C CXX)

set(DISTINIT_CUDA AUTO CACHE STRING "Build distinit::cuda: ON, OFF, or AUTO where CUDA is found")
set(DISTINIT_TORCH AUTO CACHE STRING "Use LibTorch: ON, OFF, or AUTO where it is found")
set(DISTINIT_PYTHON AUTO CACHE STRING "Build the Python package: ON, OFF, or AUTO for the tests")
option(DISTINIT_PROGRAMS "Build distinit, distinit-train and distinit-bench" ${PROJECT_IS_TOP_LEVEL})
option(DISTINIT_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(DISTINIT_TESTS "Build the tests" OFF)
option(DISTINIT_FAIL_ON_SKIP "Fail a test that skips, unless it needs a GPU" OFF)
option(DISTINIT_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/scripts/cmake)
include(GNUInstallDirs)
include(DistinitTargets)
include(DistinitDependencies)

add_subdirectory(src)
add_subdirectory(src/python)
if(TARGET distinit_cuda AND NOT DISTINIT_PROGRAMS AND NOT DISTINIT_INSTALL)
  # Within another project, only if that links it.
  set_target_properties(distinit_cuda PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(DISTINIT_INSTALL)
  include(DistinitInstall)
  if(PROJECT_IS_TOP_LEVEL)
    include(DistinitPackages)
  endif()
endif()
if(DISTINIT_TESTS)
  enable_testing()
  add_subdirectory(mpi_tests)
endif()
