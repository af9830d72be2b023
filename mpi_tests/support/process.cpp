#include "support/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <optional>
#include <ostream>
#include <stdexcept>
#include <thread>

#include "support/environment.hpp"
#include "support/scratch.hpp"
#include "support/text.hpp"

namespace distinit::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

Words child_environment(const Words& variables) {
  detail::Environment environment = detail::read_environment();
  std::erase_if(environment, [](const auto& entry) {
    return entry.first.starts_with("DISTINIT_") || entry.first.ends_with("_NUM_THREADS") ||
           entry.first == "CUDA_VISIBLE_DEVICES" || entry.first == "CUDA_DEVICE_ORDER";
  });
  for (const std::string& assignment : variables) {
    const std::size_t equals = assignment.find('=');
    environment[assignment.substr(0, equals)] = assignment.substr(equals + 1);
  }
  Words result;
  for (const auto& [name, value] : environment) result.emplace_back(name).append("=").append(value);
  return result;
}

pid_t spawn(const Words& command, const Words& environment, const ScratchFolder& output) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, output.path("out").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, 2, output.path("err").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  pid_t child = 0;
  const int error =
      posix_spawnp(&child, command.front().c_str(), &files, &attributes,
                   detail::pointers_to(command).data(), detail::pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::runtime_error("cannot start " + command.front());
  return child;
}

std::optional<int> wait_for_exit(pid_t child, Clock::time_point deadline) {
  for (int status = 0; Clock::now() < deadline; std::this_thread::sleep_for(5ms)) {
    if (waitpid(child, &status, WNOHANG) == child) {
      return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
  }
  return std::nullopt;
}

}  // namespace

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
  return stream << "status " << outcome.status << (outcome.timed_out ? ", timed out" : "")
                << " after " << outcome.took.count() << " s\n--- stdout\n"
                << outcome.out << "--- stderr\n"
                << outcome.err;
}

Outcome run(const Words& command, const Words& variables, std::chrono::seconds limit) {
  const ScratchFolder output;
  const Clock::time_point start = Clock::now();
  // Open MPI 4 jobs that share a session folder fail now and then, and tests run jobs concurrently.
  const Words own_session{"OMPI_MCA_orte_tmpdir_base=" + output.path()};
  const pid_t child = spawn(command, child_environment(own_session + variables), output);

  std::optional<int> status = wait_for_exit(child, start + limit);
  const bool timed_out = !status;
  // TERM first, so that a launcher takes its ranks along.
  for (const int signal : {SIGTERM, SIGKILL}) {
    if (status) break;
    kill(-child, signal);
    status = wait_for_exit(child, Clock::now() + 5s);
  }
  return {.status = status.value_or(-1),
          .timed_out = timed_out,
          .took = Clock::now() - start,
          .out = read_file(output.path("out")),
          .err = read_file(output.path("err"))};
}

std::size_t occurrences(std::string_view text, std::string_view part) {
  std::size_t count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

}  // namespace distinit::test
