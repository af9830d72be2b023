# The probes and the sum tests check whatever CUDA they find: here the mocks, and through
# scripts/gpu-check a real GPU.

add_executable(driver_probe driver_probe.cpp)
target_include_directories(driver_probe PRIVATE ${PROJECT_SOURCE_DIR}/mpi_tests)
target_link_libraries(driver_probe PRIVATE distinit distinit_internal)
add_executable(gpu_driver_test driver_test.cpp)
target_link_libraries(gpu_driver_test PRIVATE distinit_test_main)
distinit_add_catch_tests(gpu_driver_test driver_test.cpp)
add_dependencies(gpu_driver_test driver_probe mock_nvidia-ml mock_cuda)

if(NOT TARGET distinit_cuda)
  distinit_add_skipped_tests("built without CUDA" gpu/runtime gpu/mock gpu/real)
  return()
endif()
enable_language(CUDA)

add_executable(gpu_probe gpu_probe.cpp speed.cpp random.cu)
# The runtime is the shared one, so that the mock can take its place. CMake knows nvcc's C++20
# flag only from 3.25.2.
set_target_properties(
  gpu_probe
  PROPERTIES CUDA_RUNTIME_LIBRARY None
             CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}"
             CUDA_ARCHITECTURES "${DISTINIT_CUDA_ARCHITECTURES}")
target_compile_options(gpu_probe PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
target_include_directories(gpu_probe PRIVATE ${PROJECT_SOURCE_DIR}/mpi_tests)
target_link_libraries(gpu_probe PRIVATE distinit_cuda distinit_internal)

add_executable(gpu_runtime_test runtime_test.cpp)
target_link_libraries(gpu_runtime_test PRIVATE distinit_test_main distinit_cuda)
distinit_add_catch_tests(gpu_runtime_test runtime_test.cpp)

add_executable(gpu_values_test sum_test.cpp collectives_test.cpp gradients_test.cpp
                               sharded_sum_test.cpp stream_wait_test.cpp)
target_link_libraries(gpu_values_test PRIVATE distinit_cuda distinit_rank_test_main)
add_dependencies(gpu_runtime_test driver_probe gpu_probe gpu_values_test mock_nvidia-ml
                 mock_nccl)

set(mocks ${PROJECT_BINARY_DIR}/mpi_tests/mocks)

# add_sum_test(NAME LAYOUT GPUS [LONG] [VARIABLE...]): the sums, on hosts of GPUS mocks each.
function(add_sum_test name layout gpus)
  set(variables ${ARGN})
  set(length ${ARGN})
  list(FILTER variables EXCLUDE REGEX ^LONG$)
  list(FILTER length INCLUDE REGEX ^LONG$)
  distinit_add_test(
    gpu/mock/${name}:${layout} ${length}
    COMMAND $<TARGET_FILE:launch> ${layout} env LD_LIBRARY_PATH=${mocks}/nvml:${mocks}/cuda
            MOCK_GPUS=${gpus} ${variables} $<TARGET_FILE:gpu_values_test>)
endfunction()

add_sum_test(sum 1 4)
add_sum_test(sum 3 4 LONG DISTINIT_GPU_VISIBILITY=select)
add_sum_test(sum-with-an-old-nccl 2+1 4 MOCK_NCCL_VERSION=22105)
add_sum_test(sum-on-shared-gpus 3 2 DISTINIT_GPU_OVERFLOW=share)
add_sum_test(sum-beside-a-cpu 2 1)
distinit_add_test(
  gpu/mock/circle:3
  COMMAND $<TARGET_FILE:launch> 3 env LD_LIBRARY_PATH=${mocks}/nvml:${mocks}/cuda
          MOCK_ONE_QUEUE=1 $<TARGET_FILE:gpu_values_test> [circle])
foreach(layout 2 2+1 4 7 3+1+2 3+1+2:round-robin)
  add_sum_test(sum ${layout} 8 LONG)
endforeach()
distinit_add_test(
  gpu/mock/sum:stages LONG
  COMMAND $<TARGET_FILE:launch> ${many_hosts} env LD_LIBRARY_PATH=${mocks}/nvml:${mocks}/cuda
          MOCK_GPUS=2 $<TARGET_FILE:gpu_values_test> [stages])

# It fails if a register spills, or a thread uses local memory.
distinit_kernels_command(compile ${CMAKE_CURRENT_BINARY_DIR}/all.fatbin 80-real 86-real 89-real
                         90-real 100-real)
distinit_add_test(gpu/architectures LONG COMMAND ${compile} -Xptxas=--warning-as-error)

# Skipped without a GPU.
foreach(check speed random python trainer adapters origin sharded sums nccl aborts commands visibility
              contexts memory)
  distinit_add_test(gpu/real/${check} COMMAND ${PROJECT_SOURCE_DIR}/scripts/gpu-check --build
                                              ${PROJECT_BINARY_DIR} ${check})
  set_tests_properties(gpu/real/${check} PROPERTIES RESOURCE_LOCK gpu)
endforeach()
