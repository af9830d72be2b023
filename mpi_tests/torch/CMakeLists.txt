if(NOT DISTINIT_HAS_TORCH)
  distinit_add_skipped_tests("built without LibTorch" torch)
  return()
endif()

distinit_add_test_program(torch/input input_test.cpp LIBRARIES distinit_train_input)
distinit_add_test_program(torch/trainer trainer_test.cpp LIBRARIES distinit_train_input)
add_dependencies(torch_trainer_test distinit-train)
distinit_add_test_program(torch/check check_test.cpp)
add_dependencies(torch_check_test distinit-train distinit_cli)

set(with_torch distinit_train_model distinit_train_torch)
distinit_add_test_program(torch/library library_test.cpp LAYOUTS 1 2 3 4 7 2+1
                          LIBRARIES ${with_torch})
target_sources(torch_library_test PRIVATE written_state_test.cpp)

add_executable(torch_model_test model_test.cpp)
target_link_libraries(torch_model_test PRIVATE distinit_test_main ${with_torch})
set(model_test $<TARGET_FILE:torch_model_test>)
distinit_add_test(torch/model COMMAND ${model_test} ~[long]~[.])
distinit_add_test(torch/model:long LONG COMMAND ${model_test} [long])

# LibTorch starts once in a process, so these hidden cases get a job each.
foreach(case threads late)
  distinit_add_test(torch/model:${case} COMMAND $<TARGET_FILE:launch> 2 ${model_test} [${case}])
endforeach()
