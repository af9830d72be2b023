# A release's own folder is not part of this build: check.sh builds it as a user would.

# distinit_add_released_test(PART [LONG] [PYTHON PROGRAM])
function(distinit_add_released_test part)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" PYTHON "")
  distinit_add_test(
    released/${part} ${arg_UNPARSED_ARGUMENTS}
    # The bytecode is shared with the Python tests, so that PyTorch's sources are compiled once.
    COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONDONTWRITEBYTECODE
            PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/mpi_tests/python/bytecode
            PYTHONPATH=${PROJECT_BINARY_DIR}/python BUILD=${PROJECT_BINARY_DIR}
            CXX=${CMAKE_CXX_COMPILER} CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}
            ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${part} ${arg_PYTHON})
endfunction()

# Installing from the build tree writes to it, hence the locks.
if(DISTINIT_INSTALL)
  distinit_add_released_test(plain)
  set_tests_properties(released/plain PROPERTIES RESOURCE_LOCK install)
else()
  distinit_add_skipped_tests("built without the install rules" released/plain)
endif()

if(DISTINIT_INSTALL AND DISTINIT_HAS_TORCH)
  distinit_add_released_test(libtorch LONG)
  set_tests_properties(released/libtorch PROPERTIES RESOURCE_LOCK install)
else()
  distinit_add_skipped_tests("built without LibTorch or the install rules" released/libtorch)
endif()

if(DISTINIT_HAS_TORCH)
  distinit_add_released_test(checkpoint)
else()
  distinit_add_skipped_tests("built without LibTorch" released/checkpoint)
endif()

if(TARGET distinit_python)
  distinit_add_released_test(numpy PYTHON ${Python_EXECUTABLE})
  distinit_add_released_test(torch PYTHON ${PROJECT_SOURCE_DIR}/build/python/bin/python)
  distinit_add_released_test(resume PYTHON ${PROJECT_SOURCE_DIR}/build/python/bin/python)
else()
  distinit_add_skipped_tests("built without the Python package" released/numpy released/torch
                             released/resume)
endif()
