# What all of the project's targets have in common.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)

# Programs land in bin/ of the build tree and find the library there as they do once installed.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
file(RELATIVE_PATH distinit_bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN" "$ORIGIN/${distinit_bin_to_lib}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
include(DistinitRunPath)

# Link this privately: warnings, strict floating point, and the headers under src/.
add_library(distinit_internal INTERFACE)
target_include_directories(distinit_internal INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(
  distinit_internal
  INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wconversion>"
            "$<$<COMPILE_LANGUAGE:CXX>:-Wno-sign-conversion>"
            "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${DISTINIT_WERROR}>>:-Werror>"
            # Fused or reordered arithmetic would change the bits.
            "$<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math;-ffp-contract=off>"
            # GCC 12 sees overlaps in std::string's operators that are not there (its bug 105329).
            "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")

# distinit_glob(VARIABLE PATTERN...): the matching files, looked for again at each build.
macro(distinit_glob variable)
  file(GLOB ${variable} CONFIGURE_DEPENDS ${ARGN})
endmacro()

# distinit_shared_library(TARGET): versions it, and exports nothing outside our namespace.
function(distinit_shared_library target)
  # Public structs may grow before 1.0, and an old program must not load a library with other ones.
  set_target_properties(
    ${target} PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                         VISIBILITY_INLINES_HIDDEN ON)
  # A wheel has no symbolic links, so each further name would be a copy.
  if(NOT SKBUILD)
    set_target_properties(${target} PROPERTIES VERSION ${PROJECT_VERSION})
  endif()
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
  # Exit handlers point into the library, so it must stay loaded.
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:--version-script=${exports})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${exports})
endfunction()

# distinit_install(TARGET): installs a program, or a library as part of the CMake package.
# Call it after the target's last target_link_libraries().
function(distinit_install target)
  get_target_property(type ${target} TYPE)
  if(DISTINIT_INSTALL AND type STREQUAL EXECUTABLE)
    install(TARGETS ${target})
    distinit_set_run_path(${target} ${CMAKE_INSTALL_BINDIR})
  elseif(DISTINIT_INSTALL)
    install(TARGETS ${target} EXPORT distinit)
    if(type STREQUAL SHARED_LIBRARY)
      distinit_set_run_path(${target} ${CMAKE_INSTALL_LIBDIR})
    endif()
  endif()
endfunction()
