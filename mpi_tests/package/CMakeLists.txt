# Each script takes one way of getting distinit, outside the checkout, as far as a training job.

function(distinit_add_package_test name)
  distinit_add_test(
    package/${name} ${ARGN}
    COMMAND ${CMAKE_COMMAND} -E env BUILD=${PROJECT_BINARY_DIR} CXX=${CMAKE_CXX_COMPILER}
            MPI_CXX=${MPI_CXX_COMPILER} LIBDIR=${CMAKE_INSTALL_LIBDIR}
            CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh)
endfunction()

# These compile the whole library a second time.
distinit_add_package_test(demo LONG)
distinit_add_package_test(fetched LONG)
distinit_add_package_test(file_by_file LONG)
distinit_add_package_test(other_abi)
distinit_add_package_test(other_mpi)
distinit_add_test(
  package/symbols
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/symbols.sh $<TARGET_FILE:print_draws> $<TARGET_FILE:distinit>
          $<$<TARGET_EXISTS:distinit_cuda>:$<TARGET_FILE_DIR:distinit>/libdistinit_cuda.so>)
distinit_add_package_test(run_paths)
foreach(variant fmt gcc aarch64)
  distinit_add_test(package/compiles:${variant} LONG COMMAND python3
                    ${CMAKE_CURRENT_SOURCE_DIR}/compiles.py ${PROJECT_BINARY_DIR} ${variant})
endforeach()
if(DISTINIT_INSTALL)
  distinit_add_package_test(installed)
  distinit_add_package_test(packaged LONG)
  distinit_add_package_test(with_pytorch LONG)
  # All install from the build tree, which writes to it.
  set_tests_properties(package/installed package/packaged package/with_pytorch
                       PROPERTIES RESOURCE_LOCK install)
else()
  distinit_add_skipped_tests("built without the install rules" package/installed)
endif()
