#pragma once

#include <map>
#include <string>
#include <vector>

// The launcher's PMIx key-value store, through which ranks find out who is missing while MPI_Init
// is stuck. Open MPI's launchers have one. Under the others, nothing is published or found. A call
// may block for ever if MPI_Init is stuck in connecting to the launcher.

namespace distinit::detail {

using PmixValues = std::map<std::string, std::string>;

/// Returns false if PMIx is absent, or has not started yet.
[[nodiscard]] bool pmix_publish(const std::string& key, const std::string& text);

/// The values of those `keys` that some rank has published.
[[nodiscard]] PmixValues pmix_lookup(const std::vector<std::string>& keys);

}  // namespace distinit::detail
