# Each test_*.py is a test. The quick ones need only NumPy; those in long/ need the frameworks that
# `scripts/install-deps python` puts in build/python.

if(NOT TARGET distinit_python)
  distinit_add_test(python/all COMMAND sh -c "echo 'skipped: no Python package' && exit 77")
  return()
endif()

add_executable(python_twin twin.cpp)
target_link_libraries(python_twin PRIVATE distinit distinit_internal)
add_dependencies(python_twin distinit_python launch stand_in_nvidia-ml)

function(add_python_tests pattern python)
  distinit_glob(sources ${pattern})
  foreach(source IN LISTS sources)
    string(REGEX REPLACE ".*/test_(.*).py" "\\1" stem ${source})
    distinit_add_test(
      python/${stem} ${ARGN}
      COMMAND ${CMAKE_COMMAND} -E env BUILD=${PROJECT_BINARY_DIR}
              PYTHONPATH=${PROJECT_BINARY_DIR}/python
              CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}
              ${python} -m pytest --quiet ${source})
  endforeach()
endfunction()

add_python_tests(test_*.py ${Python_EXECUTABLE})
add_python_tests(long/test_*.py ${PROJECT_SOURCE_DIR}/build/python/bin/python LONG)
