find_package(Catch2 REQUIRED)
find_package(rapidcheck REQUIRED)
find_path(DISTINIT_RANDOM123_INCLUDE_DIR Random123/philox.h REQUIRED)
include_directories(SYSTEM ${DISTINIT_RANDOM123_INCLUDE_DIR})

# Tests spend their time in the library, so compile them fast.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/bin)

include(register.cmake)
add_subdirectory(support)
add_subdirectory(mocks)
add_subdirectory(programs)

# The library, the commands and the programs above are what is sanitized. Catch2's macros would take
# several times as long to compile.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=address")
  add_compile_options(-fno-sanitize=all -g0)
  set_property(SOURCE unit/pmi_test.cpp unit/random_builds_test.cpp
               PROPERTY COMPILE_DEFINITIONS DISTINIT_SANITIZED)
endif()

# The files of a folder form one program, so that Catch2's header is compiled only a few times.
foreach(folder unit jobs hosts)
  distinit_glob(sources ${folder}/*_test.cpp)
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE distinit_test_main)
  distinit_add_catch_tests(${folder}_tests ${sources})
endforeach()
target_link_libraries(unit_tests PRIVATE distinit_commands)
# The straggler test runs first and alone. On an overloaded host, no straggler stands out.
set_tests_properties(hosts/stacks:long PROPERTIES RUN_SERIAL ON COST 20000)

distinit_add_test(scripts/layers COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/scripts/layers_test.py)

# A sum has three stages only on more than 32 hosts.
string(REPEAT 2+ 33 many_hosts)
string(APPEND many_hosts 2)

foreach(folder ranks torch gpu python package released examples fuzz)
  add_subdirectory(${folder})
endforeach()
