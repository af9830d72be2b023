# Small programs that tests launch as jobs: NAME.cpp is `test_program("NAME")`.
distinit_glob(sources *.cpp)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE distinit distinit_internal)
endforeach()

# distinit must find the thread setter that this one defines.
set_target_properties(startup PROPERTIES ENABLE_EXPORTS ON)

target_link_libraries(group_faults PRIVATE distinit_test_trials)
