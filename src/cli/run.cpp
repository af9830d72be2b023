// `distinit run`: turns flags in the style of torchrun or horovodrun into a command for MPI's own
// launcher, and starts that.

#include <algorithm>
#include <filesystem>
#include <functional>

#include "cli/commands.hpp"
#include "cli/exec/process_state.hpp"
#include "launch/installation.hpp"
#include "launch/job_shape.hpp"
#include "launch/launcher_parent.hpp"
#include "launch/program.hpp"
#include "launch/restarts.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// Puts Python before a script or `-m MODULE`. A program for other hosts need not exist here.
std::vector<std::string> command_of_rank(std::vector<std::string> program, bool must_exist,
                                         const detail::Environment& environment) {
  const std::string name = program.front();
  std::error_code ignored;
  const bool is_here = std::filesystem::is_regular_file(name, ignored);
  const bool is_on_path = !find_program(name, environment).empty();
  if (name == "-m" || (detail::lower_case(name).ends_with(".py") && (is_here || !is_on_path))) {
    if (name != "-m" && must_exist && !is_here)
      detail::fail_input("cannot run {}: there is no such file", detail::in_quotes(name));
    const std::filesystem::path python = require_program(installation().python, environment);
    program.insert(program.begin(), python);
    return program;
  }
  // As mpirun does, look in the current folder too.
  if (is_here && !is_on_path && !name.starts_with('/')) program.front() = "./" + name;
  if (must_exist) require_program(program.front(), environment);
  return program;
}

[[noreturn]] void start_launcher(const ProcessState& state, const std::string& mpirun, Mpirun kind,
                                 const JobShape& shape, std::span<const std::string> program,
                                 detail::Environment environment) {
  std::vector<std::string> words = flags_for_job(shape, kind, environment);
  words.insert(words.begin(), mpirun);
  std::ranges::move(wrapped_in_shell(program, {}), std::back_inserter(words));
  allow_root(environment);
  // Open MPI 4 wants to find ssh even for a job on this machine alone.
  if (shape.hosts.empty() && find_program("ssh", environment).empty())
    environment.try_emplace("OMPI_MCA_plm_rsh_agent", "/bin/false");
  // Hydra gives the ranks a pipe, in which Python would hold back its output.
  if (kind == Mpirun::hydra) environment.try_emplace("PYTHONUNBUFFERED", "1");
  if (kind == Mpirun::open_mpi) fork_launcher_parent();
  state.exec(words, environment);
}

class RunCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"-n,--np,--num-proc", &shape_.ranks, "The number of ranks; also spelled -np", "N"},
        {"--nproc-per-node,--nproc_per_node", &shape_.ranks_per_host,
         "The number of ranks on each host", "N"},
        {"-H,--hosts,--host", &hosts_, "The hosts and their slots, such as node1:4,node2:4",
         "LIST"},
        {"--hostfile", &hostfile_, "A file of hosts and their slots, with one host on each line",
         "FILE"},
        {"--max-restarts,--max_restarts", &max_restarts_,
         "Start a failed job again up to N times, on the hosts that still answer", "N"},
        {"--torch", &torch_, "Set torchrun's variables, for a script that does not use distinit"},
        {"--nnodes", &host_count_, "As with torchrun; it must be the number of hosts", "N"},
        {"--standalone", &standalone_, "Ignored; it is accepted because torchrun has it"}};
  }

  int run(const Invocation& invocation) override {
    if (hosts_ && hostfile_) detail::fail_input("-H and --hostfile both name the hosts; give one");
    if (hosts_) shape_.hosts = parse_host_list(*hosts_);
    if (hostfile_) shape_.hosts = read_hostfile(*hostfile_);
    if (host_count_ && *host_count_ != std::max<std::ptrdiff_t>(1, std::ssize(shape_.hosts))) {
      detail::fail_input(
          "--nnodes cannot be {}; run this command once, and name that many hosts with -H or "
          "--hostfile. Within a scheduler's job, leave it out",
          *host_count_);
    }
    if (max_restarts_.value_or(0) < 0)
      detail::fail_input("--max-restarts cannot be {}; give a number from 0 up", *max_restarts_);

    const ProcessState state;
    detail::Environment environment = state.environment();
    std::vector<std::string> program =
        command_of_rank(invocation.program, /*must_exist=*/shape_.hosts.empty(), environment);
    if (torch_) program = with_torch_variables(program);
    // Otherwise Python orders sets of strings differently in each run, and on each rank.
    if (!detail::variable(environment, "PYTHONHASHSEED")) environment["PYTHONHASHSEED"] = "0";

    const std::string mpirun = default_mpirun(environment);
    if (find_program(mpirun, environment).empty()) {
      detail::fail_input(
          "cannot find MPI's launcher {}; put it on PATH or name it in MPIRUN. For Python, pip "
          "install mpich brings one",
          detail::in_quotes(mpirun));
    }
    const Mpirun kind = kind_of_mpirun(mpirun);
    const auto start = std::bind_front(start_launcher, std::cref(state), mpirun, kind);
    if (max_restarts_.value_or(0) == 0) start(shape_, program, environment);
    // A shape that does not fit is the user's error, and no failure of the job.
    static_cast<void>(flags_for_job(shape_, kind, environment));
    return run_with_restarts(start, shape_, program, environment, *max_restarts_);
  }

 private:
  JobShape shape_;
  std::optional<std::string> hosts_;
  std::optional<std::string> hostfile_;
  std::optional<int> host_count_;
  std::optional<int> max_restarts_;
  bool torch_ = false;
  bool standalone_ = false;
};

}  // namespace

std::unique_ptr<Command> make_run_command() { return std::make_unique<RunCommand>(); }

}  // namespace distinit::cli
