# How test programs become CTest tests. Every test has a time limit, and status 77 is a skip.

# distinit_add_test(NAME [LONG] COMMAND WORD...)
function(distinit_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg LONG "" COMMAND)
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
  # Open MPI 4 jobs that share a session folder fail now and then, as one removes it under another.
  string(MAKE_C_IDENTIFIER ${name} folder)
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT
               OMPI_MCA_orte_tmpdir_base=${PROJECT_BINARY_DIR}/mpi_tests/mpi-tmp/${folder})
  if(arg_LONG)
    set_tests_properties(${name} PROPERTIES LABELS long TIMEOUT 3600)
  endif()
endfunction()

# distinit_add_skipped_tests(REASON NAME...): lists the tests that this build cannot run.
function(distinit_add_skipped_tests reason)
  foreach(name IN LISTS ARGN)
    distinit_add_test(${name} COMMAND sh -c "echo 'skipped: ${reason}' && exit 77")
  endforeach()
endfunction()

# distinit_add_test_program(NAME SOURCE [LAYOUTS LAYOUT...] [LIBRARIES LIBRARY...])
# With LAYOUTS it runs under mpirun on each, where `job()` is its context. Test cases tagged
# "[long]" run as a test of their own, on 2 ranks.
function(distinit_add_test_program name source)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "LAYOUTS;LIBRARIES")
  string(REPLACE / _ target ${name}_test)
  add_executable(${target} ${source})
  target_link_libraries(${target} PRIVATE distinit_test_support ${arg_LIBRARIES})
  set(program $<TARGET_FILE:${target}>)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(STRINGS ${source} long_cases REGEX "\\[long\\]")

  if(NOT arg_LAYOUTS)
    target_link_libraries(${target} PRIVATE distinit_test_main)
    distinit_add_test(${name} COMMAND ${program} ~[long]~[.])
    if(long_cases)
      distinit_add_test(${name}:long LONG COMMAND ${program} [long])
    endif()
    return()
  endif()

  target_link_libraries(${target} PRIVATE distinit_rank_test_main)
  set(launch $<TARGET_FILE:launch>)
  foreach(layout IN LISTS arg_LAYOUTS)
    distinit_add_test(${name}:${layout} COMMAND ${launch} ${layout} ${program} ~[long]~[.])
  endforeach()
  if(long_cases)
    distinit_add_test(${name}:2:long LONG COMMAND ${launch} 2 ${program} [long])
  endif()
endfunction()

# distinit_add_tests(FOLDER ...): distinit_add_test_program for each FOLDER/*_test.cpp.
function(distinit_add_tests folder)
  distinit_glob(sources ${PROJECT_SOURCE_DIR}/mpi_tests/${folder}/*_test.cpp)
  foreach(source IN LISTS sources)
    string(REGEX REPLACE ".*/(.*)_test.cpp" "\\1" stem ${source})
    distinit_add_test_program(${folder}/${stem} ${source} ${ARGN})
  endforeach()
endfunction()
