# A user's project, written against distinit 0.1.0.
cmake_minimum_required(VERSION 3.22)
project(released LANGUAGES CXX)

# Fused arithmetic in these programs would make their output depend on the processor.
add_compile_options(-ffp-contract=off)

if(WITH_LIBTORCH)
  find_package(distinit 0.1 REQUIRED COMPONENTS torch)
  add_executable(with_libtorch with_libtorch.cpp)
  target_link_libraries(with_libtorch PRIVATE distinit::torch)
else()
  find_package(distinit 0.1 REQUIRED)
  add_executable(plain plain.cpp)
  target_link_libraries(plain PRIVATE distinit::distinit)
endif()
