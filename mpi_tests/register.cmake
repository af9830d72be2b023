# How test programs become CTest tests. Every test has a time limit.

# distinit_add_test(NAME [LONG] COMMAND WORD...)
# A command skips by exiting with status 77. With DISTINIT_FAIL_ON_SKIP that is a failure, except for
# the tests that need a GPU or the CUDA toolkit.
function(distinit_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg LONG "" COMMAND)
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  if(arg_LONG)
    set_tests_properties(${name} PROPERTIES LABELS long TIMEOUT 3600 COST 1000)
  endif()
  if(NOT DISTINIT_FAIL_ON_SKIP OR name MATCHES "^gpu/real" OR
     (NOT TARGET distinit_cuda AND name MATCHES "^gpu/|cuda$"))
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
  endif()
  # Open MPI 4 jobs that share a session folder fail now and then, as one removes it under another.
  string(MAKE_C_IDENTIFIER ${name} folder)
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT
               OMPI_MCA_orte_tmpdir_base=${PROJECT_BINARY_DIR}/mpi_tests/mpi-tmp/${folder})
endfunction()

# distinit_add_skipped_tests(REASON NAME...): lists the tests that this build cannot run.
function(distinit_add_skipped_tests reason)
  foreach(name IN LISTS ARGN)
    distinit_add_test(${name} COMMAND sh -c "echo 'skipped: ${reason}' && exit 77")
  endforeach()
endfunction()

# Sets `name` to FOLDER/NAME for FOLDER/NAME_test.cpp, and the Catch2 filters for that file's
# `quick_cases` and `long_cases`.
macro(distinit_select_cases source)
  cmake_path(ABSOLUTE_PATH ${source})
  string(REGEX REPLACE ".*/(.*/.*)_test.cpp" "\\1" name ${${source}})
  cmake_path(GET ${source} STEM stem)
  set(quick_cases [\#${stem}]~[long]~[.])
  set(long_cases [\#${stem}][long])
endmacro()

# distinit_add_layouts(PROGRAM SOURCE... [LONG] LAYOUTS LAYOUT...)
# Runs the quick cases of each source in the Catch2 program under mpirun, on each layout.
function(distinit_add_layouts program)
  cmake_parse_arguments(PARSE_ARGV 1 arg LONG "" LAYOUTS)
  if(arg_LONG)
    set(length LONG)
  endif()
  foreach(source IN LISTS arg_UNPARSED_ARGUMENTS)
    distinit_select_cases(source)
    foreach(layout IN LISTS arg_LAYOUTS)
      distinit_add_test(${name}:${layout} ${length} COMMAND $<TARGET_FILE:launch> ${layout}
                        $<TARGET_FILE:${program}> ${quick_cases})
    endforeach()
  endforeach()
endfunction()

# distinit_add_catch_tests(PROGRAM SOURCE... [LAYOUTS LAYOUT...] [LONG_LAYOUTS LAYOUT...])
# Makes the cases of each FOLDER/NAME_test.cpp in the Catch2 program a test, named FOLDER/NAME. With
# layouts, the test runs under mpirun on each. The cases that are tagged "[long]" are a separate
# test, which then runs on 2 ranks.
function(distinit_add_catch_tests program)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LAYOUTS;LONG_LAYOUTS")
  distinit_add_layouts(${program} ${arg_UNPARSED_ARGUMENTS} LAYOUTS ${arg_LAYOUTS})
  distinit_add_layouts(${program} ${arg_UNPARSED_ARGUMENTS} LONG LAYOUTS ${arg_LONG_LAYOUTS})
  set(program $<TARGET_FILE:${program}>)
  foreach(source IN LISTS arg_UNPARSED_ARGUMENTS)
    distinit_select_cases(source)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(STRINGS ${source} has_long_cases REGEX "\\[long\\]")

    if(NOT arg_LAYOUTS)
      distinit_add_test(${name} COMMAND ${program} ${quick_cases})
    endif()
    if(has_long_cases AND arg_LAYOUTS)
      distinit_add_test(${name}:2:long LONG COMMAND $<TARGET_FILE:launch> 2 ${program} ${long_cases})
    elseif(has_long_cases)
      distinit_add_test(${name}:long LONG COMMAND ${program} ${long_cases})
    endif()
  endforeach()
endfunction()
