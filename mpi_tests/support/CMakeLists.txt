add_library(distinit_test_support STATIC launch.cpp process.cpp scratch.cpp)
# Separate objects, since only programs that launch jobs define skip().
set_target_properties(distinit_test_support PROPERTIES UNITY_BUILD OFF)
target_include_directories(distinit_test_support PUBLIC ${PROJECT_SOURCE_DIR}/mpi_tests)
target_link_libraries(distinit_test_support PUBLIC distinit distinit_internal Catch2::Catch2
                                                   rapidcheck)
target_compile_definitions(
  distinit_test_support
  PRIVATE DISTINIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}" DISTINIT_BINARY_DIR="${PROJECT_BINARY_DIR}"
          DISTINIT_MPIEXEC="${MPIEXEC_EXECUTABLE}")

# Catch2's runner takes long to compile, so both kinds of main() share one copy.
add_library(distinit_catch_session STATIC session.cpp)
target_link_libraries(distinit_catch_session PUBLIC distinit_test_support)

add_library(distinit_test_main STATIC test_main.cpp)
target_link_libraries(distinit_test_main PUBLIC distinit_catch_session)

add_library(distinit_rank_test_main STATIC rank_test_main.cpp)
target_link_libraries(distinit_rank_test_main PUBLIC distinit_catch_session)

add_executable(launch launch_main.cpp)
target_link_libraries(launch PRIVATE distinit_test_support)

# Operations on groups with their serial references, for a test and for a program.
add_library(distinit_test_trials STATIC random_plan.cpp trials.cpp)
target_include_directories(distinit_test_trials PUBLIC ${PROJECT_SOURCE_DIR}/mpi_tests)
target_link_libraries(distinit_test_trials PUBLIC distinit distinit_internal)
