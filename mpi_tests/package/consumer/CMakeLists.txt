# A user's project. It gets distinit from FROM_GIT or FROM_FOLDER if given, else as installed.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(FROM_GIT)
  include(FetchContent)
  FetchContent_Declare(distinit GIT_REPOSITORY ${FROM_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(distinit)
elseif(FROM_FOLDER)
  add_subdirectory(${FROM_FOLDER} distinit)
else()
  find_package(distinit 0.1 REQUIRED)
endif()

add_executable(fit fit.cpp)
target_link_libraries(fit PRIVATE distinit::distinit)
install(TARGETS fit)
