# A user's project, written against distinit 0.1.0, that takes the addresses of its functions.
cmake_minimum_required(VERSION 3.22)
project(addresses LANGUAGES CXX)

if(WITH_LIBTORCH)
  find_package(distinit 0.1 REQUIRED COMPONENTS torch)
  add_library(with_libtorch OBJECT with_libtorch.cpp)
  target_link_libraries(with_libtorch PRIVATE distinit::torch)
  return()
endif()

find_package(distinit 0.1 REQUIRED OPTIONAL_COMPONENTS cuda)
find_package(Threads REQUIRED)
add_executable(plain plain.cpp)
target_link_libraries(plain PRIVATE distinit::distinit Threads::Threads)
if(distinit_cuda_FOUND)
  add_executable(with_cuda with_cuda.cpp)
  target_link_libraries(with_cuda PRIVATE distinit::cuda)
endif()
