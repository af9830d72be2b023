# FindMPI takes the first mpiexec on PATH, even if MPI_CXX_COMPILER names another MPI.

# distinit_use_launcher_of(WRAPPER): sets MPIEXEC_EXECUTABLE to the mpiexec beside a compiler
# wrapper, with the same suffix, if there is one. Links are followed, since Debian's mpicxx and
# mpiexec are separate alternatives that may lead to different MPIs.
function(distinit_use_launcher_of wrapper)
  if(wrapper AND NOT IS_ABSOLUTE "${wrapper}")
    find_program(wrapper_on_path "${wrapper}" NO_CACHE)
    set(wrapper "${wrapper_on_path}")
  endif()
  while(EXISTS "${wrapper}")
    cmake_path(GET wrapper PARENT_PATH folder)
    if(wrapper MATCHES "/mpi(cxx|c\\+\\+|CC|icpc|icpx|gxx)([^/]*)$")
      set(launcher "${folder}/mpiexec${CMAKE_MATCH_2}")
      if(EXISTS "${launcher}")
        set_property(CACHE MPIEXEC_EXECUTABLE PROPERTY VALUE "${launcher}")
      endif()
    endif()
    if(NOT IS_SYMLINK "${wrapper}")
      break()
    endif()
    file(READ_SYMLINK "${wrapper}" wrapper)
    cmake_path(ABSOLUTE_PATH wrapper BASE_DIRECTORY "${folder}")
  endwhile()
endfunction()
