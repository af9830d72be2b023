# The command, with the three libraries that only it uses.
set(src ${PROJECT_SOURCE_DIR}/src)
distinit_glob(sources *.cpp */*.cpp ${src}/trace/*.cpp ${src}/launch/*.cpp ${src}/report/*.cpp)
list(FILTER sources EXCLUDE REGEX /cli/main[a-z_]*.cpp$)
# Its functions take nlohmann's types, so the library does not export them.
list(APPEND sources ../plan/json.cpp)

# Apart from main(), so that unit tests can reach the subcommands' parts.
add_library(distinit_commands STATIC ${sources})
target_link_libraries(distinit_commands PUBLIC distinit distinit_internal CLI11::CLI11)
set_target_properties(distinit_commands PROPERTIES POSITION_INDEPENDENT_CODE ON)
# More optimisation would only slow the build, and most of all that of CLI11's header.
target_compile_options(distinit_commands PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(
  ../launch/installation.cpp PROPERTIES COMPILE_DEFINITIONS
                                        DISTINIT_BUILT_WITH_MPIRUN="${MPIEXEC_EXECUTABLE}")

# The command embeds the script that simulates hosts.
set(on_hosts ${PROJECT_SOURCE_DIR}/src/launch/on-hosts)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${on_hosts})
file(READ ${on_hosts} on_hosts_text)
file(CONFIGURE OUTPUT on_hosts_text.inc CONTENT "R\"script(@on_hosts_text@)script\"\n" @ONLY)

# It also embeds the tracer's Python source.
set(tracer ${PROJECT_SOURCE_DIR}/src/python/tracer)
file(GLOB_RECURSE tracer_files RELATIVE ${tracer} CONFIGURE_DEPENDS ${tracer}/*.py)
set(tracer_entries "")
foreach(name IN LISTS tracer_files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tracer}/${name})
  file(READ ${tracer}/${name} text)
  string(APPEND tracer_entries "{\"${name}\", R\"python(${text})python\"},\n")
endforeach()
file(CONFIGURE OUTPUT tracer_files.inc CONTENT "@tracer_entries@" @ONLY)
target_include_directories(distinit_commands PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# `doctor` lists what the build supports.
set(pmix "not found, so a start-up time-out cannot name the missing ranks")
if(DISTINIT_PMIX_INCLUDE_DIR)
  set(pmix "found, so a start-up time-out can name the missing ranks")
endif()
set(torch "not built")
if(DISTINIT_HAS_TORCH)
  set(torch ${Torch_VERSION})
endif()
set_property(
  SOURCE doctor/survey.cpp
  PROPERTY COMPILE_DEFINITIONS "DISTINIT_BUILT_WITH_HWLOC=\"${DISTINIT_HWLOC_VERSION}\""
           "DISTINIT_BUILT_WITH_PMIX=\"${pmix}\"" "DISTINIT_BUILT_WITH_TORCH=\"${torch}\"")

add_executable(distinit_cli main.cpp)
set_target_properties(distinit_cli PROPERTIES OUTPUT_NAME distinit)
target_link_libraries(distinit_cli PRIVATE distinit_commands)
distinit_install(distinit_cli)
