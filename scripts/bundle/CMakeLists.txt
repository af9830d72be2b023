# A bundle's trainer and Python module, on its prebuilt libdistinit and the PyTorch in TORCH_ROOT.
cmake_minimum_required(VERSION 3.22)
project(distinit_train LANGUAGES CXX)

file(GLOB sources src/trainer/*.cpp)
add_executable(distinit-train ${sources})
set_target_properties(distinit-train PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/bin)
target_compile_features(distinit-train PRIVATE cxx_std_20)
target_compile_options(distinit-train PRIVATE -O1 -ffp-contract=off)
target_compile_definitions(distinit-train PRIVATE OMPI_SKIP_MPICXX)
target_include_directories(distinit-train PRIVATE include src)

# PyTorch's own CMake package would ask for cuDNN and NVTX, and probe the GPUs. Our fmt comes before
# the one in its headers.
target_include_directories(distinit-train SYSTEM PRIVATE third_party ${TORCH_ROOT}/include
                           ${TORCH_ROOT}/include/torch/csrc/api/include)
file(GLOB own lib/libdistinit.so lib/libmpi.so.* lib/libfmt.so.* lib/libutf8proc.so)
file(GLOB torch ${TORCH_ROOT}/lib/libtorch.so ${TORCH_ROOT}/lib/libtorch_cpu.so
     ${TORCH_ROOT}/lib/libc10.so)
file(GLOB torch_cuda ${TORCH_ROOT}/lib/libtorch_cuda.so ${TORCH_ROOT}/lib/libc10_cuda.so)
if(torch_cuda)
  find_package(CUDAToolkit REQUIRED)
  target_include_directories(distinit-train SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
# The CUDA back end registers itself as it loads, so it must be linked though nothing names it.
target_link_options(distinit-train PRIVATE LINKER:--no-as-needed,--allow-shlib-undefined)
target_link_libraries(distinit-train PRIVATE ${own} ${torch} ${torch_cuda} ${CMAKE_DL_LIBS})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED PATHS ${PROJECT_SOURCE_DIR}/third_party/nanobind/cmake NO_DEFAULT_PATH)
file(GLOB sources src/python/*.cpp)
nanobind_add_module(_core NB_DOMAIN distinit ${sources})
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/distinit)
target_compile_features(_core PRIVATE cxx_std_20)
target_compile_definitions(_core PRIVATE OMPI_SKIP_MPICXX)
target_include_directories(_core PRIVATE include src)
target_include_directories(_core SYSTEM PRIVATE third_party)
target_link_libraries(_core PRIVATE ${own})
