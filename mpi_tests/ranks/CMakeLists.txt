# These tests run on every rank of a job, where `job()` is the context.

set(layouts LAYOUTS 1 3 2+1 3+1+2:round-robin LONG_LAYOUTS 2 4 7 3+1+2)

distinit_glob(sources *_test.cpp)
list(FILTER sources EXCLUDE REGEX steady_step_test.cpp$)
add_executable(ranks_tests ${sources})
target_link_libraries(ranks_tests PRIVATE distinit_rank_test_main distinit_test_trials)
distinit_add_catch_tests(ranks_tests ${sources} ${layouts})

# This test replaces the allocator, so it is a program of its own.
add_executable(steady_step_test steady_step_test.cpp)
target_link_libraries(steady_step_test PRIVATE distinit_rank_test_main)
distinit_add_catch_tests(steady_step_test steady_step_test.cpp ${layouts})

# Two hosts with the same number of ranks end a sum by exchanging their partial sums.
distinit_add_layouts(ranks_tests sum_test.cpp overlap_test.cpp groups_test.cpp LAYOUTS 1+1 2+2)

distinit_add_test(ranks/sum:stages LONG COMMAND $<TARGET_FILE:launch> ${many_hosts}
                                                $<TARGET_FILE:ranks_tests> [stages])
distinit_add_test(ranks/groups:2+2:long LONG COMMAND $<TARGET_FILE:launch> 2+2
                                                     $<TARGET_FILE:ranks_tests> [\#groups_test][long])
# A round has more leaves than one merge takes.
distinit_add_test(ranks/sharded_sum:many LONG COMMAND $<TARGET_FILE:launch> 35
                  $<TARGET_FILE:ranks_tests> "a ShardedSum has the bits of the serial tree - float")
foreach(layout 5 6 3+1+2 3+1+2:round-robin)
  distinit_add_test(ranks/groups:${layout}:long LONG COMMAND $<TARGET_FILE:launch> ${layout}
                    $<TARGET_FILE:ranks_tests> [\#groups_test]~[leaks])
endforeach()
