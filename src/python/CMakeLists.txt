# The extension module. In a build tree the package is python/distinit, with links to its sources.

set(need REQUIRED)
if(NOT DISTINIT_PYTHON)
  return()
elseif(DISTINIT_PYTHON STREQUAL AUTO)
  # An interpreter without a sanitizer's runtime cannot load a module that needs it.
  if(NOT DISTINIT_TESTS OR CMAKE_CXX_FLAGS MATCHES -fsanitize)
    return()
  endif()
  set(need QUIET)
  if(NOT DEFINED Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/build/tools/bin/python)
    set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/build/tools/bin/python CACHE FILEPATH "Python")
  endif()
endif()
find_package(Python 3.10 ${need} COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_hint
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG ${need} HINTS ${nanobind_hint})
endif()
if(NOT nanobind_FOUND)
  message(STATUS "distinit: no Python with nanobind, so the Python package is left out")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/distinit)
distinit_glob(sources *.cpp)
nanobind_add_module(distinit_python NB_DOMAIN distinit NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(distinit_python PRIVATE distinit distinit_internal)
set_target_properties(distinit_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY
                                                 ${package} INSTALL_RPATH $ORIGIN/lib)

if(TARGET distinit_commands)
  add_library(distinit_command MODULE ../cli/main_for_python.cpp)
  target_link_libraries(distinit_command PRIVATE distinit_commands)
  target_link_options(distinit_command PRIVATE LINKER:--exclude-libs,ALL)
endif()

set(carried "")
set(libraries distinit distinit_cuda distinit_portable)
# Outside a wheel the command is a target of its own, so that the module builds without it.
if(SKBUILD)
  list(APPEND libraries distinit_command)
endif()
foreach(target IN LISTS libraries)
  if(TARGET ${target})
    list(APPEND carried ${target})
  endif()
endforeach()
add_dependencies(distinit_python ${carried})

if(SKBUILD)
  install(TARGETS distinit_python DESTINATION . COMPONENT python)
  install(TARGETS ${carried} LIBRARY DESTINATION lib COMPONENT python NAMELINK_SKIP)
  return()
endif()

file(MAKE_DIRECTORY ${package})
file(CREATE_LINK ${PROJECT_BINARY_DIR}/lib ${package}/lib SYMBOLIC)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/distinit_torch_hook ${package}_torch_hook SYMBOLIC)
distinit_glob(entries distinit/*.py distinit/*.pyi distinit/py.typed distinit/torch
              distinit/accelerate distinit/transformers distinit/trl distinit/lightning
              distinit/horovod)
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()
