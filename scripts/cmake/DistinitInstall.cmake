# The headers, the CMake package and the pkg-config file. None of them names the prefix.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/distinit)

install(DIRECTORY include/distinit TYPE INCLUDE)
install(EXPORT distinit NAMESPACE distinit:: FILE distinit-targets.cmake DESTINATION ${package_dir})

configure_file(${CMAKE_CURRENT_LIST_DIR}/distinit-config.cmake.in distinit-config.cmake @ONLY)
write_basic_package_version_file(distinit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/distinit-config.cmake
              ${PROJECT_BINARY_DIR}/distinit-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM MPI_CXX_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE pc_mpi_cflags)
list(JOIN pc_mpi_cflags " " pc_mpi_cflags)
list(JOIN MPI_CXX_LIBRARIES " " pc_mpi_libs)
configure_file(${CMAKE_CURRENT_LIST_DIR}/distinit.pc.in distinit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/distinit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
