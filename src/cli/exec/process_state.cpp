#include "cli/exec/process_state.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <vector>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

bool is_open_descriptor(int descriptor) { return fcntl(descriptor, F_GETFD) != -1; }

std::set<int> open_descriptors() {
  std::set<int> descriptors;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    descriptors.insert(detail::parse_number<int>(entry.path().filename().native()).value_or(-1));
  }
  // Drop the descriptor that the directory iterator used.
  std::erase_if(descriptors, std::not_fn(is_open_descriptor));
  return descriptors;
}

bool can_be_run(const std::filesystem::path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

}  // namespace

void require_program(const std::string& name, const detail::Environment& environment) {
  if (name.find('/') != std::string::npos) {
    if (can_be_run(name)) return;
    detail::fail_input("cannot run {}: {}", detail::in_quotes(name),
                       access(name.c_str(), F_OK) == 0
                           ? "it is not an executable file; use chmod +x, or name its interpreter"
                           : "there is no such file on this host");
  }
  const std::string path = detail::raw_variable(environment, "PATH").value_or("/bin:/usr/bin");
  const auto has_it = [&](const std::filesystem::path& folder) {
    return can_be_run(folder / name);
  };
  if (std::ranges::any_of(detail::split(path, ':'), has_it)) return;
  detail::fail_input("cannot run {}: it is not on this host's PATH; give its whole path",
                     detail::in_quotes(name));
}

ProcessState::ProcessState()
    : environment_(detail::read_environment()), descriptors_(open_descriptors()) {
  pthread_sigmask(SIG_SETMASK, nullptr, &blocked_);
  for (int number = 1; number < NSIG; ++number) {
    if (struct sigaction action{}; sigaction(number, nullptr, &action) == 0) {
      ignores_signal_[number] = action.sa_handler == SIG_IGN;
    }
  }
}

void ProcessState::exec(std::span<const std::string> program, detail::Environment variables) const {
  variables.insert(environment_.begin(), environment_.end());
  // MPI_Finalize has closed this one, and its number will soon be that of one of the program's.
  const auto to_launcher = detail::parse_number<int>(variables["PMI_FD"]);
  if (!to_launcher || !is_open_descriptor(*to_launcher)) variables.erase("PMI_FD");
  std::vector<std::string> assignments;
  assignments.reserve(variables.size());
  for (const auto& [name, value] : variables) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }

  std::fflush(nullptr);
  for (const int descriptor : open_descriptors()) {
    if (!descriptors_.contains(descriptor)) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  }
  restore_signals();
  execvpe(program[0].c_str(), detail::pointers_to(program).data(),
          detail::pointers_to(assignments).data());

  const int code = errno;
  detail::fail_input("cannot run {}: {}", detail::in_quotes(program[0]),
                     code == ENOENT
                         ? "the interpreter that it names is missing; check its #! line, "
                           "and that its lines do not end in CR LF"
                         : detail::system_message(code));
}

void ProcessState::restore_signals() const {
  for (const auto& [number, is_ignored] : ignores_signal_) {
    std::signal(number, is_ignored ? SIG_IGN : SIG_DFL);
  }
  pthread_sigmask(SIG_SETMASK, &blocked_, nullptr);
}

}  // namespace distinit::cli
