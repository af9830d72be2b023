#include "support/environment.hpp"

#include <unistd.h>

#include <cstdlib>

#include "support/text.hpp"

namespace distinit::detail {

Environment read_environment() {
  Environment environment;
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const std::size_t equals = text.find('='); equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::optional<std::string> raw_variable(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  if (found == environment.end()) return std::nullopt;
  return found->second;
}

std::optional<std::string> variable(const Environment& environment, std::string_view name) {
  std::string value(trimmed(raw_variable(environment, name).value_or("")));
  if (value.empty()) return std::nullopt;
  return value;
}

void write_variable(const std::string& name, const std::optional<std::string>& value) {
  if (value) {
    setenv(name.c_str(), value->c_str(), /*replace=*/1);
  } else {
    unsetenv(name.c_str());
  }
}

}  // namespace distinit::detail
