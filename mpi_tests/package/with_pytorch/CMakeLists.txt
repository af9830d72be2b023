# A user's project that links PyTorch from pip and distinit::cuda, and calls NCCL itself.
cmake_minimum_required(VERSION 3.22)
project(with_pytorch LANGUAGES CXX)

find_package(distinit REQUIRED COMPONENTS torch cuda)
add_executable(gradients gradients.cpp)
target_link_libraries(gradients PRIVATE distinit::cuda distinit::torch)
