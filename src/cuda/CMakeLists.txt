# distinit::cuda is a library of its own, so that libdistinit never needs CUDA.

# Sets `missing` to what the build lacks, or to nothing.
function(distinit_find_cuda missing)
  # From 12.2 a memory pool takes a limit.
  find_package(CUDAToolkit 12.2 QUIET)
  if(NOT CUDAToolkit_FOUND)
    set(${missing} "no CUDA Toolkit 12.2 or newer (CUDAToolkit_ROOT)" PARENT_SCOPE)
    return()
  endif()

  find_path(DISTINIT_NCCL_INCLUDE_DIR nccl.h PATH_SUFFIXES include
            HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS})
  # The package on PyPI has only the versioned name.
  find_library(DISTINIT_NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR PATH_SUFFIXES lib
               HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_LIBRARY_DIR})
  if(DISTINIT_NCCL_INCLUDE_DIR)
    file(STRINGS ${DISTINIT_NCCL_INCLUDE_DIR}/nccl.h nccl_version
         REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
    list(TRANSFORM nccl_version REPLACE "[^0-9]" "")
    list(JOIN nccl_version . nccl_version)
  endif()
  # From 2.14 a communicator can start without blocking.
  if(NOT DISTINIT_NCCL_LIBRARY OR NOT nccl_version VERSION_GREATER_EQUAL 2.14)
    set(${missing} "no NCCL 2.14 or newer (NCCL_ROOT)" PARENT_SCOPE)
    return()
  endif()

  if(NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(${missing} "no nvcc that works with this C++ compiler (CUDAHOSTCXX)" PARENT_SCOPE)
    return()
  endif()
  message(STATUS "distinit: using CUDA ${CUDAToolkit_VERSION} and NCCL ${nccl_version}")
  set(${missing} "" PARENT_SCOPE)
endfunction()

# distinit_cuda_sources(TARGET SOURCE...): adds sources for nvcc.
function(distinit_cuda_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  # The runtime is shared with the user's program. CMake knows nvcc's C++20 flag only from 3.25.2.
  set_target_properties(
    ${target}
    PROPERTIES CUDA_RUNTIME_LIBRARY None
               CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}"
               CUDA_ARCHITECTURES "${DISTINIT_CUDA_ARCHITECTURES}")
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
endfunction()

set(missing "DISTINIT_CUDA is ${DISTINIT_CUDA}")
if(DISTINIT_CUDA)
  distinit_find_cuda(missing)
endif()

set(plugin_file "")
if(NOT missing)
  # Code for 80 also runs on 86 and 89, and newer GPUs compile that for 90 when they load it.
  set(architectures 75-real 80-real 90)
  if(CMAKE_CUDA_ARCHITECTURES)
    set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  endif()
  set(DISTINIT_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to compile for")
  find_package(CUDAToolkit REQUIRED QUIET)
  enable_language(CUDA)

  distinit_glob(sources *.cpp)
  list(FILTER sources EXCLUDE REGEX /plugin_loader.cpp$)
  add_library(distinit_cuda SHARED ${sources})
  add_library(distinit::cuda ALIAS distinit_cuda)
  distinit_cuda_sources(distinit_cuda chain.cu)
  # Fused or flushed arithmetic would change the bits.
  target_compile_options(distinit_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-ftz=false>")
  set_target_properties(distinit_cuda PROPERTIES EXPORT_NAME cuda)
  target_include_directories(distinit_cuda SYSTEM PUBLIC ${DISTINIT_NCCL_INCLUDE_DIR})
  target_link_libraries(distinit_cuda PUBLIC distinit CUDA::cudart ${DISTINIT_NCCL_LIBRARY}
                        PRIVATE distinit_internal)
  distinit_shared_library(distinit_cuda)
  distinit_install(distinit_cuda)
  set(plugin_file $<TARGET_FILE_NAME:distinit_cuda>)
elseif(DISTINIT_CUDA AND NOT DISTINIT_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "distinit: DISTINIT_CUDA is ${DISTINIT_CUDA}, but there is ${missing}")
else()
  message(STATUS "distinit: ${missing}, so distinit::cuda is left out")
endif()

target_sources(distinit PRIVATE plugin_loader.cpp)
set_source_files_properties(
  plugin_loader.cpp TARGET_DIRECTORY distinit
  PROPERTIES COMPILE_DEFINITIONS DISTINIT_CUDA_PLUGIN="${plugin_file}")
