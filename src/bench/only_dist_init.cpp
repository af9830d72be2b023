// The start-up benchmark compares the run time of this program with that of only_mpi_init.cpp.

#include <distinit/context.hpp>

int main() { distinit::dist_init({.seed = 1}); }
