#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace distinit::detail {

/// Environment variables by name. Code takes this copy instead of calling getenv(), so that tests
/// can pass any environment.
using Environment = std::map<std::string, std::string, std::less<>>;

[[nodiscard]] Environment read_environment();

/// The variable exactly as it is set.
[[nodiscard]] std::optional<std::string> raw_variable(const Environment& environment,
                                                      std::string_view name);

/// The variable without surrounding blanks. An empty one counts as unset.
[[nodiscard]] std::optional<std::string> variable(const Environment& environment,
                                                  std::string_view name);

/// Sets a variable of this process, or unsets it.
///
/// It publishes a changed copy of the environment, and keeps the old one. setenv() would free the
/// old one, which crashes Open MPI's progress thread if that is inside getenv().
void write_variable(const std::string& name, const std::optional<std::string>& value);

}  // namespace distinit::detail
