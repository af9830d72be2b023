if(NOT DISTINIT_HAS_TORCH)
  distinit_add_skipped_tests("built without LibTorch" torch)
  return()
endif()

# These files run distinit-train or test its input, and need none of LibTorch's headers.
set(trainer_sources input_test.cpp trainer_test.cpp check_test.cpp)
add_executable(trainer_tests ${trainer_sources})
target_link_libraries(trainer_tests PRIVATE distinit_test_main distinit_train_input)
add_dependencies(trainer_tests distinit-train distinit_cli)
distinit_add_catch_tests(trainer_tests ${trainer_sources})

# LibTorch's headers are slow to compile, so two programs share one set of objects. The first program
# joins a job before any case runs, and the cases of the second call dist_init() themselves.
add_library(torch_test_cases OBJECT library_test.cpp written_state_test.cpp model_test.cpp)
target_link_libraries(torch_test_cases PUBLIC distinit_test_support distinit_train_model
                                       PRIVATE distinit_train_torch)

add_executable(torch_ranks_tests)
target_link_libraries(torch_ranks_tests PRIVATE torch_test_cases distinit_rank_test_main)
distinit_add_catch_tests(torch_ranks_tests library_test.cpp written_state_test.cpp
                         LAYOUTS 1 3 2+1 LONG_LAYOUTS 2 4 7)

add_executable(torch_tests)
target_link_libraries(torch_tests PRIVATE torch_test_cases distinit_test_main)
distinit_add_catch_tests(torch_tests model_test.cpp)

# LibTorch starts once in a process, so these hidden cases get a job each.
foreach(case threads late)
  distinit_add_test(torch/model:${case} COMMAND $<TARGET_FILE:launch> 2 $<TARGET_FILE:torch_tests>
                                                [${case}])
endforeach()
