#include "support/environment.hpp"

#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "support/catch.hpp"

namespace distinit::test {
namespace {

std::vector<const char*> entries_of(char* const* array) {
  std::vector<const char*> entries;
  for (; *array != nullptr; ++array) entries.push_back(*array);
  return entries;
}

TEST_CASE("writing a variable leaves the array that another thread may be reading") {
  const std::string name = "VARIABLE_UNDER_TEST";
  for (const std::optional<std::string>& value :
       {std::optional<std::string>("first"), {"a=b"}, {""}, {}}) {
    char* const* const old_array = environ;
    const std::vector<const char*> old_entries = entries_of(old_array);
    detail::write_variable(name, value);
    CHECK(entries_of(old_array) == old_entries);
    CHECK(entries_of(environ) != old_entries);
    CHECK(detail::raw_variable(detail::read_environment(), name) == value);
    CHECK((std::getenv(name.c_str()) != nullptr) == value.has_value());
  }
}

}  // namespace
}  // namespace distinit::test
