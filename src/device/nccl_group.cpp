// Implements `NcclGroup`: what ranks tell each other over MPI before they start NCCL.

#include <algorithm>
#include <array>

#include "collective/allgather.hpp"
#include "collective/host_result.hpp"
#include "device/communicator.hpp"
#include "facts/cuda_driver.hpp"
#include "facts/files.hpp"
#include "support/text.hpp"

namespace distinit::detail::device {
namespace {

Task allgather_in_group(Channel& channel, std::string own, Failure failure, std::string& all) {
  const Call call{
      .kind = "the start of NCCL", .failure = failure.message, .failure_kind = failure.kind};
  Buffer sent;
  char* const start = sent.room_for<char>(own.size());
  std::ranges::copy(own, start);
  HostResult received;
  co_await allgather_task(channel, call, {start, own.size()}, received.result());
  all.assign(reinterpret_cast<const char*>(received.bytes.data()), received.bytes.size());
}

/// `rank` is 0 for the sender and 1 for the receiver. MPI may use this task's local variables as
/// buffers, because a message's task is not destroyed after a fault.
Task allgather_in_pair(Queue& queue, int rank, std::string own, Failure failure, std::string& all) {
  struct Header {
    std::size_t bytes;
    bool has_failed;
    ErrorKind kind;
  };
  std::array<Header, 2> headers{};
  std::array<std::string, 2> texts;
  texts[rank] = failure.message.empty() ? std::move(own) : with_own_name(failure.message);
  headers[rank] = {texts[rank].size(), !failure.message.empty(), failure.kind};

  // This queue carries data only from the sender, so the receiver uses the tag of its header.
  const int own_tag = rank == 0 ? tags::point_to_point : tags::receive_header;
  const int their_tag = rank == 0 ? tags::receive_header : tags::point_to_point;
  queue.send(queue.peer, own_tag, std::as_bytes(std::span(&headers[rank], 1)));
  queue.receive(queue.peer, their_tag, std::as_writable_bytes(std::span(&headers[1 - rank], 1)));
  co_await queue.transfers_done();
  texts[1 - rank].resize(headers[1 - rank].bytes);
  queue.send(queue.peer, own_tag, std::as_bytes(std::span(texts[rank])));
  queue.receive(queue.peer, their_tag, std::as_writable_bytes(std::span(texts[1 - rank])));
  co_await queue.transfers_done();

  for (const int end : {0, 1}) {
    if (headers[end].has_failed)
      throw SharedError(headers[end].kind, texts[end], /*is_reporter=*/end == rank);
  }
  all = texts[0] + texts[1];
}

/// The variables as NCCL will see them: the environment, then the user's file, then the system's.
Environment nccl_environment() {
  Environment environment = read_environment();
  const std::string own_file =
      variable(environment, "NCCL_CONF_FILE")
          .value_or(variable(environment, "HOME").value_or("") + "/.nccl.conf");
  add_nccl_conf(environment, read_system_file(own_file));
  add_nccl_conf(environment, read_system_file("/etc/nccl.conf"));
  return environment;
}

GpuReport own_report(const Context& dist) {
  static_cast<void>(OwnGpu::of(dist));
  if (dist.gpus().empty()) return {};
  const Gpu& gpu = dist.gpus().front();
  // Without NVML, only CUDA knows the UUID.
  const std::string uuid = start_cuda().at(ordinal_of(dist, /*index=*/0));
  const Environment environment = nccl_environment();
  GpuReport report{.uuid = (gpu.uuid.starts_with("MIG-") ? "MIG-" : "GPU-") + uuid,
                   .pci_bus_id = gpu.pci_bus_id,
                   .host_id = std::to_string(std::hash<std::string>()(
                       raw_variable(environment, "NCCL_HOSTID").value_or(""))),
                   .settings = nccl_settings(environment)};
  report.nccl_problem =
      failure_of([&] {
        report.settings.insert(report.settings.begin(), "NCCL " + nccl().version());
      }).message;
  return report;
}

}  // namespace

NcclGroup nccl_group_of(Job& job, Channel& channel) {
  return {&job, channel.host_map(), channel.rank(),
          [&channel](std::string own, Failure failure, std::string& all) {
            return allgather_in_group(channel, std::move(own), std::move(failure), all);
          }};
}

NcclGroup nccl_group_of(Job& job, Queue& messages, bool is_sending) {
  const int rank = is_sending ? 0 : 1;
  std::array<int, 2> ends{};
  ends[rank] = messages.members->rank;
  ends[1 - rank] = messages.peer;
  return {&job, messages.members->host_map.subset(ends), rank,
          [&messages, rank](std::string own, Failure failure, std::string& all) {
            return allgather_in_pair(messages, rank, std::move(own), std::move(failure), all);
          }};
}

Task collect_inventory(const NcclGroup& group, GpuInventory& inventory) {
  GpuReport own;
  const Failure failure = failure_of([&] { own = own_report(Context(*group.job)); });
  std::string all;
  Task exchange = group.allgather(own.to_text() + '\0', failure, all);
  co_await std::move(exchange);

  all.pop_back();
  std::vector<GpuReport> reports;
  for (const std::string_view text : split(all, '\0'))
    reports.push_back(GpuReport::from_text(text));
  inventory = make_inventory(reports, group.host_map);
}

}  // namespace distinit::detail::device
