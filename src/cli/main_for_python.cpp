// The entry point of the `distinit` command in the Python package. Python first chooses and loads
// an MPI library, and then calls the command as a shared library.

#include <cstdlib>

#include "cli/command_line.hpp"
#include "launch/installation.hpp"

/// `mpirun` is null if the package was built for one MPI.
extern "C" [[noreturn]] void distinit_main(int argc, char** argv, const char* python,
                                           const char* mpirun) {
  distinit::cli::Installation& installation = distinit::cli::installation();
  installation.python = python;
  // With -m, a file of the current folder could take the place of one of Python's modules.
  installation.own_command = {python, "-c",
                              "import sys; sys.path[:] = filter(None, sys.path); from "
                              "distinit.__main__ import main; main()"};
  if (mpirun != nullptr) installation.mpirun = mpirun;
  std::exit(distinit::cli::run_command_line(argc, argv));
}
