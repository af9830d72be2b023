# The kernels of the option `portable`. Any program may preload them, so they need only libc and libm.

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()
distinit_glob(sources *.cpp)
add_library(distinit_portable MODULE ${sources})
target_include_directories(distinit_portable PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(
  distinit_portable PRIVATE $<TARGET_PROPERTY:distinit_internal,INTERFACE_COMPILE_OPTIONS> -O3 -mavx2
                            -mfma -fno-math-errno -fno-exceptions -fno-sanitize=all)
target_link_options(distinit_portable PRIVATE -fno-sanitize=all LINKER:--as-needed)
target_link_libraries(distinit_portable PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(tile_avx512.cpp PROPERTIES COMPILE_OPTIONS -mavx512f)
set_target_properties(distinit_portable PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "")
add_dependencies(distinit distinit_portable)
if(DISTINIT_INSTALL)
  install(TARGETS distinit_portable DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
