cmake_minimum_required(VERSION 3.22)
project(distinit_examples LANGUAGES CXX)

find_package(distinit 0.3 REQUIRED OPTIONAL_COMPONENTS torch)

add_executable(plain plain.cpp)
target_link_libraries(plain PRIVATE distinit::distinit)

if(distinit_torch_FOUND)
  add_executable(with_libtorch with_libtorch.cpp)
  target_link_libraries(with_libtorch PRIVATE distinit::torch)
endif()
