# Test-only libraries that take a real one's place when their folder is on LD_LIBRARY_PATH.

# distinit_add_mock(FOLDER NAME SOVERSION SOURCE...): builds FOLDER/libNAME.so.SOVERSION, and
# `mock_folder("FOLDER")` finds it.
function(distinit_add_mock folder name soversion)
  add_library(mock_${name} SHARED ${ARGN})
  target_link_libraries(mock_${name} PRIVATE distinit_internal)
  set_target_properties(
    mock_${name}
    PROPERTIES OUTPUT_NAME ${name}
               SOVERSION ${soversion}
               LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mpi_tests/mocks/${folder})
endfunction()

distinit_add_mock(nvml nvidia-ml 1 nvml.cpp)
distinit_add_mock(cuda cuda 1 cuda_driver.cpp)

if(TARGET distinit_cuda)
  find_package(CUDAToolkit REQUIRED QUIET)
  target_sources(mock_cuda PRIVATE cuda_work.cpp gpu.cpp)
  target_include_directories(mock_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(mock_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  # It runs the kernels' threads, where a GPU would refuse a misaligned access.
  set_source_files_properties(
    cuda_work.cpp
    PROPERTIES COMPILE_OPTIONS "-O2;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

  distinit_add_mock(cuda cudart ${CUDAToolkit_VERSION_MAJOR} cuda_runtime.cpp)
  # Programs ask for the runtime's symbols by this version.
  set(symbol_versions ${CMAKE_CURRENT_BINARY_DIR}/cudart.map)
  file(CONFIGURE OUTPUT ${symbol_versions}
       CONTENT "libcudart.so.${CUDAToolkit_VERSION_MAJOR} { global: *; };")
  target_link_options(mock_cudart PRIVATE LINKER:--version-script=${symbol_versions})
  target_link_libraries(mock_cudart PUBLIC mock_cuda)

  distinit_add_mock(cuda nccl 2 nccl.cpp)
  target_include_directories(mock_nccl SYSTEM PRIVATE ${DISTINIT_NCCL_INCLUDE_DIR})
  target_compile_definitions(mock_nccl PRIVATE DEFAULT_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(mock_nccl PRIVATE mock_cudart)
endif()
