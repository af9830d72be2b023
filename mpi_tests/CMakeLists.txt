find_package(Catch2 REQUIRED)
find_package(rapidcheck REQUIRED)
find_path(DISTINIT_RANDOM123_INCLUDE_DIR Random123/philox.h REQUIRED)
include_directories(SYSTEM ${DISTINIT_RANDOM123_INCLUDE_DIR})

# Tests spend their time in the library, so compile them fast.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/bin)

include(register.cmake)
add_subdirectory(support)
add_subdirectory(stand_ins)
add_subdirectory(programs)

# The library, the commands and the programs above are what is sanitized. Catch2's macros would take
# several times as long to compile.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=address")
  add_compile_options(-fno-sanitize=all -g0)
  set_property(SOURCE unit/random_builds_test.cpp PROPERTY COMPILE_DEFINITIONS DISTINIT_SANITIZED)
endif()

# Each *_test.cpp is a test program, and its folder says how it runs.
distinit_add_tests(unit LIBRARIES distinit_commands)
distinit_add_tests(ranks LAYOUTS 1 2 3 4 7 2+1 3+1+2 3+1+2:round-robin)
# Only two like hosts end a sum with a swap.
foreach(layout 1+1 2+2)
  foreach(test sum overlap)
    distinit_add_test(ranks/${test}:${layout} COMMAND $<TARGET_FILE:launch> ${layout}
                                                      $<TARGET_FILE:ranks_${test}_test> ~[long]~[.])
  endforeach()
endforeach()
# A sum has three stages only on more than 32 hosts.
string(REPEAT 2+ 33 many_hosts)
string(APPEND many_hosts 2)
distinit_add_test(ranks/sum:stages LONG COMMAND $<TARGET_FILE:launch> ${many_hosts}
                                                $<TARGET_FILE:ranks_sum_test> [stages])
target_link_libraries(ranks_groups_test PRIVATE distinit_test_trials)
set(groups_test $<TARGET_FILE:ranks_groups_test>)
distinit_add_test(ranks/groups:2+2 COMMAND $<TARGET_FILE:launch> 2+2 ${groups_test} ~[long]~[.])
distinit_add_test(ranks/groups:2+2:long LONG COMMAND $<TARGET_FILE:launch> 2+2 ${groups_test}
                                                     [long])
foreach(layout 5 6 3+1+2 3+1+2:round-robin)
  distinit_add_test(ranks/groups:${layout}:long LONG COMMAND $<TARGET_FILE:launch> ${layout}
                                                             ${groups_test} ~[leaks])
endforeach()
distinit_add_tests(jobs)
distinit_add_tests(hosts)
distinit_add_test(scripts/layers COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/scripts/layers_test.py)

# These need more than the library, and register their own tests.
foreach(folder torch gpu python package released examples fuzz)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
