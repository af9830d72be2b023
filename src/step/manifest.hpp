#pragma once

#include <distinit/group.hpp>
#include <map>
#include <string>
#include <string_view>

namespace distinit::detail {

/// The settings that a checkpoint was made with, as text by their names.
///
/// The library fills in what it knows of the job, and each trainer adds the settings of its own
/// that affect the bits. A manifest never mentions the number of ranks. A resume compares the
/// entries that both manifests have, so a later release can add entries within one "version".
using Manifest = std::map<std::string, std::string>;

/// The job's part of a manifest: versions, options, hardware and the variables that choose kernels.
/// The arguments are those of `hardware_of`.
[[nodiscard]] Manifest manifest_of_job(const Group& group, int intra_op_threads,
                                       bool has_tensors_on_gpu);

/// Refuses a resume whose settings differ from the checkpoint's, and names each difference. Does
/// not communicate. `checkpoint` is the checkpoint's path, for the message.
void require_same_settings(const Group& group, const Manifest& saved, const Manifest& current,
                           std::string_view checkpoint);

}  // namespace distinit::detail
