# The programs in docs/examples. The C++ ones are part of this build, so that clang-tidy sees them.

set(examples ${PROJECT_SOURCE_DIR}/docs/examples)

# distinit_add_example_test(NAME [LONG] [RUN WORD...])
function(distinit_add_example_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" RUN)
  distinit_add_test(
    examples/${name} ${arg_UNPARSED_ARGUMENTS}
    # The bytecode is shared with the Python tests, so that PyTorch's sources are compiled once.
    # Without a hash seed each rank would restart, and import PyTorch twice.
    COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONDONTWRITEBYTECODE PYTHONHASHSEED=0
            PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/mpi_tests/python/bytecode
            PYTHONPATH=${PROJECT_BINARY_DIR}/python BUILD=${PROJECT_BINARY_DIR}
            CXX=${CMAKE_CXX_COMPILER} CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}
            ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${arg_RUN})
endfunction()

add_executable(example_plain ${examples}/plain.cpp)
target_link_libraries(example_plain PRIVATE distinit distinit_internal)
distinit_add_example_test(plain RUN $<TARGET_FILE:example_plain>)

if(DISTINIT_HAS_TORCH)
  add_executable(example_with_libtorch ${examples}/with_libtorch.cpp)
  target_link_libraries(example_with_libtorch PRIVATE distinit_train_torch distinit_internal)
  distinit_add_example_test(libtorch RUN $<TARGET_FILE:example_with_libtorch>)
else()
  distinit_add_skipped_tests("built without LibTorch" examples/libtorch)
endif()

if(TARGET distinit_python)
  distinit_add_example_test(numpy RUN ${Python_EXECUTABLE} ${examples}/with_numpy.py)
  distinit_add_example_test(pytorch RUN ${PROJECT_SOURCE_DIR}/build/python/bin/python
                                        ${examples}/with_pytorch.py)
  distinit_add_example_test(accelerate LONG RUN ${PROJECT_SOURCE_DIR}/build/python/bin/python
                                                ${examples}/with_accelerate.py)
  distinit_add_example_test(fsdp LONG RUN ${PROJECT_SOURCE_DIR}/build/python/bin/python
                                          ${examples}/with_fsdp.py)
else()
  distinit_add_skipped_tests("built without the Python package" examples/numpy examples/pytorch)
endif()

# Installing from the build tree writes to it, hence the lock.
if(DISTINIT_INSTALL)
  distinit_add_example_test(installed LONG)
  set_tests_properties(examples/installed PROPERTIES RESOURCE_LOCK install)
else()
  distinit_add_skipped_tests("built without the install rules" examples/installed)
endif()
