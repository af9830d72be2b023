# With -fsanitize=fuzzer-no-link (the preset "fuzz") this is a fuzzer. Otherwise it replays the corpus.
add_executable(fuzz_parsers parsers.cpp ${PROJECT_SOURCE_DIR}/src/trainer/safetensors.cpp)
target_include_directories(fuzz_parsers PRIVATE ${PROJECT_SOURCE_DIR}/mpi_tests)
target_link_libraries(fuzz_parsers PRIVATE distinit_commands)
if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)
  return()
endif()

target_sources(fuzz_parsers PRIVATE replay.cpp)
target_link_libraries(fuzz_parsers PRIVATE distinit_test_support)
foreach(target options devices slurm cgroup trace checkpoint pmi)
  distinit_add_test(fuzz/${target} COMMAND env FUZZ_TARGET=${target} $<TARGET_FILE:fuzz_parsers>
                    ${CMAKE_CURRENT_SOURCE_DIR}/corpus/${target})
endforeach()
