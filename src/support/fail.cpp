#include "support/fail.hpp"

#include "support/immortal.hpp"

namespace distinit::detail {
namespace {

/// The start of this process's messages, such as "rank 3 (node1): ". It is empty outside a job.
Guarded<std::string>& own_prefix() { return immortal<Guarded<std::string>, SharedError>(); }

}  // namespace

void set_own_name(std::string name) { own_prefix().store(std::move(name) + ": "); }

std::string with_own_name(std::string_view message) { return own_prefix().load().append(message); }

std::string without_own_name(std::string_view message) {
  const std::string prefix = own_prefix().load();
  return std::string(message.starts_with(prefix) ? message.substr(prefix.size()) : message);
}

}  // namespace distinit::detail
