# Test-only libraries that take a real one's place when their folder is on LD_LIBRARY_PATH.

# distinit_add_stand_in(FOLDER NAME SOVERSION SOURCE...): builds FOLDER/libNAME.so.SOVERSION, and
# `stand_in_folder("FOLDER")` finds it.
function(distinit_add_stand_in folder name soversion)
  add_library(stand_in_${name} SHARED ${ARGN})
  target_link_libraries(stand_in_${name} PRIVATE distinit_internal)
  set_target_properties(
    stand_in_${name}
    PROPERTIES OUTPUT_NAME ${name}
               SOVERSION ${soversion}
               LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mpi_tests/stand_ins/${folder})
endfunction()

distinit_add_stand_in(nvml nvidia-ml 1 nvml.cpp)
