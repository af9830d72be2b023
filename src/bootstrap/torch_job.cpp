#include "bootstrap/torch_job.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "bootstrap/socket.hpp"
#include "support/fail.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr int largest_world_size = 1'000'000;
constexpr int largest_port = 65535;

int number_between(const Environment& environment, std::string_view name, int low, int high) {
  const std::string text = variable(environment, name).value_or("");
  const std::optional<int> number = parse_number<int>(text);
  if (!number || *number < low || *number > high) {
    fail_input(
        "{} cannot be {}; use a number from {} to {}. To run this process alone, unset RANK and "
        "WORLD_SIZE",
        name, in_quotes(text), low, high);
  }
  return *number;
}

}  // namespace

TorchJob read_torch_job(const Environment& environment) {
  // Scripts say "not distributed" in several ways, such as with RANK=-1 or WORLD_SIZE=0.
  if (parse_number<int>(variable(environment, "WORLD_SIZE").value_or("")).value_or(2) <= 1)
    return {};
  const auto text_of = [&](std::string_view name) {
    return variable(environment, name).value_or("");
  };
  TorchJob job{.size = number_between(environment, "WORLD_SIZE", 1, largest_world_size),
               .address = text_of("MASTER_ADDR"),
               .expects_store = text_of("TORCHELASTIC_USE_AGENT_STORE") == "True"};
  job.rank = number_between(environment, "RANK", 0, job.size - 1);

  const std::optional<int> local_size = parse_number<int>(text_of("LOCAL_WORLD_SIZE"));
  job.is_on_one_host =
      local_size ? *local_size >= job.size : job.address.empty() || is_loopback(job.address);
  if (!job.is_on_one_host && job.address.empty()) {
    fail_input("rank {} of {} cannot find the other hosts; set MASTER_ADDR to rank 0's host",
               job.rank, job.size);
  }
  if (!job.is_on_one_host || !text_of("MASTER_PORT").empty())
    job.port = number_between(environment, "MASTER_PORT", 0, largest_port);

  // Without a port, only their common parent tells the ranks of one job from those of another.
  const std::string identity =
      fmt::format("{} {} {}", job.port != 0 ? job.port : -getppid(), text_of("TORCHELASTIC_RUN_ID"),
                  text_of("DISTINIT_JOB_SECRET"));
  job.local_name =
      fmt::format("distinit-{}-{:016x}", geteuid(), hash_of(job.address + ' ' + identity));
  // The hosts may know rank 0's host by different names, so the key leaves the address out.
  job.key = fmt::format("{:016x}", hash_of(identity));
  return job;
}

}  // namespace distinit::detail
