#include "cli/doctor/survey.hpp"

#include <fmt/format.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <array>
#include <distinit/error.hpp>
#include <filesystem>

#include "collective/job.hpp"
#include "device/plugin.hpp"
#include "facts/network.hpp"
#include "facts/processor.hpp"
#include "facts/shared_library.hpp"
#include "plan/json.hpp"
#include "runtime/exchange.hpp"
#include "support/fail.hpp"
#include "transport/mpi.hpp"

namespace distinit::cli {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Survey, traits, variables, addresses, named, boot_id,
                                   free_shm_bytes, lacks_shared_memory, has_fabric,
                                   ucx_lacks_threads, mpi_init_seconds)

namespace {

std::string nvidia_driver_version() {
  const auto nvml = detail::SharedLibrary::if_loaded("libnvidia-ml.so.1");
  if (nvml.call("nvmlInit_v2") != 0) return "none";
  std::array<char, 96> text{};
  const int status =
      nvml.call("nvmlSystemGetDriverVersion", text.data(), unsigned{text.size() - 1});
  nvml.call("nvmlShutdown");
  return status == 0 ? text.data() : "unknown";
}

std::string cuda_libraries() {
  if (!detail::device::built_with_cuda()) return "not built";
  try {
    return detail::device::library_versions();
  } catch (const Error& error) {
    return detail::without_own_name(error.what());
  }
}

bool has_fabric_device() {
  return std::ranges::any_of(std::array{"/sys/class/infiniband", "/sys/class/cxi"},
                             [](const char* folder) {
                               std::error_code missing;
                               return !std::filesystem::is_empty(folder, missing) && !missing;
                             });
}

/// False if there is no UCX, or one that is too old to tell.
bool is_ucx_without_threads() {
  constexpr int multiple_threads = 2;
  // As ucp_lib_attr_t.
  struct {
    std::uint64_t wanted_fields = 1;
    int max_thread_level = multiple_threads;
  } attributes;
  return detail::SharedLibrary::load("libucp.so.0").call("ucp_lib_query", &attributes) == 0 &&
         attributes.max_thread_level < multiple_threads;
}

Survey survey_own_rank(const Context& dist) {
  Survey survey{.traits = {{"distinit version", version()},
                           {"MPI version", detail::mpi_name()},
                           {"CPU model", detail::processor_model()},
                           {"CPU instruction set", detail::instruction_set()}},
                .addresses = detail::network_addresses(),
                .boot_id = detail::boot_id(),
                .lacks_shared_memory =
                    dist.local_size() > 1 && detail::channel_of(dist).host_memory() == nullptr,
                .has_fabric = has_fabric_device(),
                .mpi_init_seconds = dist.job().mpi_init_time.count()};
  survey.ucx_lacks_threads = survey.has_fabric && is_ucx_without_threads();
  if (dist.node_count() > 1) survey.named = detail::own_name_addresses();
  if (!dist.gpus().empty()) {
    survey.traits.insert({{"GPU model", dist.gpus().front().name},
                          {"NVIDIA driver", nvidia_driver_version()},
                          {"CUDA libraries", cuda_libraries()}});
  }
  for (const auto& [name, value] : detail::read_environment()) {
    for (const char* start : {"NCCL_", "GLOO_", "OMPI_MCA_btl", "OMPI_MCA_pml", "OMPI_MCA_mtl"}) {
      if (name.starts_with(start) && !value.empty()) survey.variables[name] = value;
    }
  }
  if (struct statvfs shm{}; statvfs("/dev/shm", &shm) == 0) {
    // A tmpfs without a limit has no blocks.
    survey.free_shm_bytes = shm.f_blocks == 0 ? UINT64_MAX : shm.f_bavail * shm.f_frsize;
  }
  return survey;
}

}  // namespace

JobSurvey gather_survey(const Context& dist) {
  std::string own;
  nlohmann::json::to_cbor(survey_own_rank(dist), own);
  JobSurvey job_survey{detail::gather_placement(dist), {}};
  detail::Channel& channel = detail::channel_of(dist);
  const auto collective = channel.enter({.kind = "doctor"});
  for (const std::string& bytes : channel.gather(own)) {
    job_survey.surveys.push_back(nlohmann::json::from_cbor(bytes).get<Survey>());
  }
  return job_survey;
}

std::vector<std::pair<std::string, std::string>> build_features() {
  return {{"distinit", version()},
          {"MPI", detail::mpi_name()},
          {"hwloc", DISTINIT_BUILT_WITH_HWLOC},
          {"PMIx", DISTINIT_BUILT_WITH_PMIX},
          {"CUDA", cuda_libraries()},
          {"LibTorch", DISTINIT_BUILT_WITH_TORCH}};
}

}  // namespace distinit::cli
