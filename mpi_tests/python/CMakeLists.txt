# Each test_*.py is a test. Those here need only NumPy. Those in frameworks/ need PyTorch, Trainer,
# Lightning and mpi4py, and those in long/ more, all of which scripts/install-deps puts in build/python.

if(NOT TARGET distinit_python)
  distinit_add_skipped_tests("built without the Python package" python/all)
  return()
endif()

add_executable(python_twin twin.cpp)
target_link_libraries(python_twin PRIVATE distinit distinit_internal)
add_dependencies(python_twin distinit_python launch mock_nvidia-ml)

# These settings avoid page faults, which take about a quarter of the time of PyTorch's import and of
# its steps. A test that relies on malloc's defaults sets GLIBC_TUNABLES to an empty value.
string(JOIN : malloc_settings glibc.malloc.hugetlb=1 glibc.malloc.top_pad=0x4000000
       glibc.malloc.mmap_threshold=0x2000000 glibc.malloc.trim_threshold=0x10000000)

function(add_python_tests pattern python)
  # Without a cache of bytecode, each rank would compile PyTorch's sources again.
  set(pytest
      ${CMAKE_COMMAND} -E env --unset=PYTHONDONTWRITEBYTECODE
      PYTHONPYCACHEPREFIX=${CMAKE_CURRENT_BINARY_DIR}/bytecode BUILD=${PROJECT_BINARY_DIR}
      PYTHONPATH=${PROJECT_BINARY_DIR}/python GLIBC_TUNABLES=${malloc_settings}
      CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER} ${python} -m pytest --quiet)
  distinit_glob(sources ${pattern})
  foreach(source IN LISTS sources)
    string(REGEX REPLACE ".*/test_(.*).py" "\\1" stem ${source})
    distinit_add_test(python/${stem} ${ARGN} COMMAND ${pytest} -m "not slow" ${source})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(STRINGS ${source} slow_cases REGEX "pytest.mark.slow")
    if(slow_cases)
      distinit_add_test(python/${stem}:long LONG COMMAND ${pytest} -m slow ${source})
    endif()
  endforeach()
endfunction()

add_python_tests(test_*.py ${Python_EXECUTABLE})
add_python_tests(frameworks/test_*.py ${PROJECT_SOURCE_DIR}/build/python/bin/python)
add_python_tests(long/test_*.py ${PROJECT_SOURCE_DIR}/build/python/bin/python LONG)
# Both make the wheel in one folder.
set_tests_properties(python/wheel python/wheel_under_torchrun PROPERTIES RESOURCE_LOCK wheel)
# The longest tests start first, so that no core is idle at the end.
set_tests_properties(python/sharded_pretrained python/trl_pretrained python/wheel_under_torchrun
                     PROPERTIES COST 4000)
set_tests_properties(python/chaos python/wheel PROPERTIES COST 3000)
# The time limit leaves room for CHAOS_SEEDS=20.
set_tests_properties(python/chaos PROPERTIES TIMEOUT 10000)
