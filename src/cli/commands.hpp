#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "cli/command.hpp"

namespace distinit::cli {

std::unique_ptr<Command> make_run_command();
std::unique_ptr<Command> make_info_command();
std::unique_ptr<Command> make_plan_command();
std::unique_ptr<Command> make_doctor_command();
std::unique_ptr<Command> make_exec_command();
std::unique_ptr<Command> make_check_command();
std::unique_ptr<Command> make_diff_command();

struct CommandEntry {
  std::string_view name;
  std::string_view summary;
  std::unique_ptr<Command> (*make)();
  bool takes_library_flags = false;
  /// Needs `-- PROGRAM ARGS...`.
  bool takes_program = false;
  /// As with mpirun, the program may also follow the flags without `--`.
  bool is_launcher = false;
};

inline constexpr auto commands = std::to_array<CommandEntry>({
    {.name = "run",
     .summary = "Start a script or a program on several ranks, through MPI's launcher",
     .make = make_run_command,
     .takes_program = true,
     .is_launcher = true},
    {.name = "info",
     .summary = "Show what each rank gets: GPUs, seed, CPUs and threads",
     .make = make_info_command,
     .takes_library_flags = true},
    {.name = "plan",
     .summary = "Show what each rank would get, and why, without MPI or a GPU",
     .make = make_plan_command,
     .takes_library_flags = true},
    {.name = "doctor",
     .summary = "Check that the hosts are ready for a long job",
     .make = make_doctor_command,
     .takes_library_flags = true},
    {.name = "exec",
     .summary = "Do the start-up for a program that you cannot change, then run it",
     .make = make_exec_command,
     .takes_library_flags = true,
     .takes_program = true},
    {.name = "check",
     .summary = "Run a program on several layouts, and name the first bits that differ",
     .make = make_check_command,
     .takes_library_flags = true,
     .takes_program = true},
    {.name = "diff",
     .summary = "Compare two traces, or two checkpoints, and name what differs",
     .make = make_diff_command},
});

}  // namespace distinit::cli
