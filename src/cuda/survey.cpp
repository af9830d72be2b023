#include "cuda/survey.hpp"

#include <distinit/cuda.hpp>

#include "collective/job.hpp"
#include "cuda/device.hpp"
#include "cuda/status.hpp"
#include "facts/cuda_driver.hpp"
#include "facts/files.hpp"
#include "support/text.hpp"

namespace distinit::detail::cuda {
namespace {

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
  if (dist.gpus().empty()) return {};
  const DeviceScope scope(dist);
  const Gpu& gpu = dist.gpus().front();
  // Without NVML, only CUDA knows the UUID.
  const std::string uuid = start_cuda().at(distinit::cuda::device(dist));
  const Environment environment = nccl_environment();
  GpuReport report{.uuid = (gpu.uuid.starts_with("MIG-") ? "MIG-" : "GPU-") + uuid,
                   .pci_bus_id = gpu.pci_bus_id,
                   .host_id = std::to_string(std::hash<std::string>()(
                       raw_variable(environment, "NCCL_HOSTID").value_or(""))),
                   .settings = nccl_settings(environment)};
  report.settings.insert(report.settings.begin(), "NCCL " + nccl_version());
  return report;
}

GpuInventory survey(const Context& dist) {
  GpuReport own;
  enter_after(dist, {.kind = "the start of distinit::cuda"}, [&] { own = own_report(dist); });

  Channel& channel = channel_of(dist);
  std::vector<GpuReport> reports;
  for (const std::string& text : channel.gather(own.to_text())) {
    reports.push_back(GpuReport::from_text(text));
  }
  GpuInventory inventory = make_inventory(reports, channel.roster());

  std::size_t members = inventory.members.size();
  channel.broadcast(std::as_writable_bytes(std::span(&members, 1)), 0);
  inventory.members.resize(members);
  channel.broadcast(std::as_writable_bytes(std::span(inventory.members)), 0);
  for (std::string* const text :
       {&inventory.shared_gpus, &inventory.unequal_settings, &inventory.host_fallback_reason}) {
    channel.broadcast(*text, 0);
  }
  return inventory;
}

}  // namespace

void enter_after(const Group& group, Call call, const std::function<void()>& prepare) {
  std::string failure;
  try {
    prepare();
  } catch (const Error& error) {
    failure = without_own_name(error.what());
    call.failure = failure;
    call.failure_kind = error.kind();
  }
  channel_of(group).agree(call);
}

const GpuInventory& inventory_of(const Context& dist) {
  auto& inventory = dist.job().attachments.get<std::optional<GpuInventory>>();
  if (!inventory) inventory = survey(dist);
  return *inventory;
}

}  // namespace distinit::detail::cuda
