# The plug-in, which is also the library behind distinit::cuda. Only it is built with CUDA.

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

# Sets `command` to one that compiles the kernels. Architectures are spelt as CMake spells them.
function(distinit_kernels_command command fatbin)
  # Fused or flushed arithmetic would change the bits, and the kernels should use only registers.
  set(flags -std=c++20 -fmad=false -ftz=false -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(DISTINIT_WERROR)
    list(APPEND flags --Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags -ccbin=${CMAKE_CUDA_HOST_COMPILER})
  endif()
  foreach(architecture IN LISTS ARGN)
    if(NOT architecture MATCHES "^([0-9]+[a-z]?)(-real|-virtual)?$")
      list(APPEND flags -arch=${architecture})
      continue()
    endif()
    if(NOT CMAKE_MATCH_2 STREQUAL -virtual)
      list(APPEND flags -gencode=arch=compute_${CMAKE_MATCH_1},code=sm_${CMAKE_MATCH_1})
    endif()
    if(NOT CMAKE_MATCH_2 STREQUAL -real)
      list(APPEND flags -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
    endif()
  endforeach()
  set(${command}
      ${CMAKE_CUDA_COMPILER} ${flags} -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
      -fatbin -o ${fatbin} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.cu
      PARENT_SCOPE)
endfunction()

set(missing "DISTINIT_CUDA is ${DISTINIT_CUDA}")
if(DISTINIT_CUDA)
  distinit_find_cuda(missing)
endif()

set(plugin_file "")
if(NOT missing)
  find_package(CUDAToolkit REQUIRED QUIET)
  # Code for 80 also runs on 86 and 89, and newer GPUs compile the last one's when they load it.
  set(architectures 75-real 80-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    set(architectures 75-real 80-real 90-real 100)
  endif()
  if(CMAKE_CUDA_ARCHITECTURES)
    set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  endif()
  set(DISTINIT_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to compile for")
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  distinit_kernels_command(compile ${fatbin} ${DISTINIT_CUDA_ARCHITECTURES})
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${compile} -MD -MF ${fatbin}.d -MT ${fatbin}
    DEPENDS kernels.cu
    DEPFILE ${fatbin}.d
    VERBATIM)

  distinit_glob(sources *.cpp)
  add_library(distinit_cuda SHARED ${sources} ${fatbin})
  add_library(distinit::cuda ALIAS distinit_cuda)
  set_source_files_properties(driver.cpp PROPERTIES OBJECT_DEPENDS ${fatbin} COMPILE_DEFINITIONS
                                                    DISTINIT_KERNELS="${fatbin}")
  # Where NCCL is looked for last.
  cmake_path(GET DISTINIT_NCCL_LIBRARY PARENT_PATH nccl_folder)
  set_target_properties(distinit_cuda PROPERTIES EXPORT_NAME cuda)
  set_property(TARGET distinit_cuda APPEND PROPERTY INSTALL_RPATH ${nccl_folder})
  target_include_directories(distinit_cuda SYSTEM PUBLIC ${DISTINIT_NCCL_INCLUDE_DIR}
                             PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  # A program may call the runtime and NCCL itself. Once installed, distinit-config.cmake picks NCCL.
  target_link_libraries(distinit_cuda PUBLIC distinit PRIVATE distinit_internal
                        INTERFACE CUDA::cudart $<BUILD_INTERFACE:${DISTINIT_NCCL_LIBRARY}>)
  distinit_shared_library(distinit_cuda)
  distinit_install(distinit_cuda)
  set(plugin_file $<TARGET_FILE_NAME:distinit_cuda>)
elseif(DISTINIT_CUDA AND NOT DISTINIT_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "distinit: DISTINIT_CUDA is ${DISTINIT_CUDA}, but there is ${missing}")
else()
  message(STATUS "distinit: ${missing}, so distinit::cuda is left out")
endif()

set_source_files_properties(
  ../device/plugin_loader.cpp TARGET_DIRECTORY distinit
  PROPERTIES COMPILE_DEFINITIONS DISTINIT_CUDA_PLUGIN="${plugin_file}")
