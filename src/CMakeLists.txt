set(parts support options facts plan bootstrap transport collective runtime random reduce audit gradients
          step device watch)
list(TRANSFORM parts APPEND /*.cpp)
distinit_glob(sources ${parts})

add_library(distinit SHARED ${sources})
add_library(distinit::distinit ALIAS distinit)
target_compile_features(distinit PUBLIC cxx_std_20)
target_include_directories(distinit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(distinit PUBLIC MPI::MPI_CXX PRIVATE distinit_internal
                                                           PkgConfig::DISTINIT_HWLOC)
math(EXPR version_number
     "${PROJECT_VERSION_MAJOR} * 10000 + ${PROJECT_VERSION_MINOR} * 100 + ${PROJECT_VERSION_PATCH}")
target_compile_definitions(distinit PRIVATE DISTINIT_VERSION="${PROJECT_VERSION}"
                                            DISTINIT_VERSION_NUMBER=${version_number})
if(DISTINIT_PMIX_INCLUDE_DIR)
  target_include_directories(distinit SYSTEM PRIVATE ${DISTINIT_PMIX_INCLUDE_DIR})
endif()
if(CMAKE_CXX_FLAGS MATCHES -Og)
  # GCC cannot do xxHash's forced inlining at that level.
  target_compile_definitions(distinit PRIVATE XXH_NO_INLINE_HINTS=1)
endif()
# In a unity build, GCC takes a coroutine's frame for a type that is declared in a header.
target_compile_options(distinit PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
# Lets the widening of float16 be vectorised. It changes no result.
set_source_files_properties(audit/statistics.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Only called once the CPU has been asked.
  set_source_files_properties(audit/xxh3_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
  # GCC 12 warns of its own AVX-512 headers (its bug 105593).
  set_source_files_properties(audit/xxh3_avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-w")
endif()
distinit_shared_library(distinit)
distinit_install(distinit)

# Only headers, so that it fits whichever LibTorch the user builds against.
add_library(distinit_torch INTERFACE)
add_library(distinit::torch ALIAS distinit_torch)
set_target_properties(distinit_torch PROPERTIES EXPORT_NAME torch)
target_link_libraries(distinit_torch INTERFACE distinit torch)
distinit_install(distinit_torch)

add_subdirectory(cuda)
add_subdirectory(portable)
if(DISTINIT_PROGRAMS)
  add_subdirectory(cli)
  add_subdirectory(bench)
  add_subdirectory(trainer)
endif()
