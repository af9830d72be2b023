distinit_glob(sources *.cpp */*.cpp)
list(FILTER sources EXCLUDE REGEX /cli/main.cpp$)

# Apart from main(), so that unit tests can reach the subcommands' parts.
add_library(distinit_commands STATIC ${sources})
target_link_libraries(distinit_commands PUBLIC distinit distinit_internal CLI11::CLI11)

add_executable(distinit_cli main.cpp)
set_target_properties(distinit_cli PROPERTIES OUTPUT_NAME distinit)
target_link_libraries(distinit_cli PRIVATE distinit_commands)
distinit_install(distinit_cli)
