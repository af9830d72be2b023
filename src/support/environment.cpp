#include "support/environment.hpp"

#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <vector>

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
  struct Published {
    std::mutex mutex;
    std::deque<std::string> entries;
    std::deque<std::vector<char*>> arrays;
  };
  // This is never freed, since the environment is still read while the process exits.
  static Published& published = *new Published;
  const std::scoped_lock lock(published.mutex);

  const std::string prefix = name + '=';
  std::vector<char*>& array = published.arrays.emplace_back();
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with(prefix)) array.push_back(*entry);
  }
  if (value) array.push_back(published.entries.emplace_back(prefix + *value).data());
  array.push_back(nullptr);
  std::atomic_ref(environ).store(array.data());
}

}  // namespace distinit::detail
