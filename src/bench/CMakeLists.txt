add_executable(distinit-bench main.cpp commands.cpp race.cpp scale.cpp serial.cpp shards.cpp
                              sums.cpp)
target_link_libraries(distinit-bench PRIVATE distinit distinit_internal CLI11::CLI11)
distinit_install(distinit-bench)

# The two sides of the start-up benchmark. The peer must not even load distinit.
add_executable(only-dist-init only_dist_init.cpp)
target_link_libraries(only-dist-init PRIVATE distinit)
add_executable(only-mpi-init only_mpi_init.cpp)
target_link_libraries(only-mpi-init PRIVATE MPI::MPI_CXX)
