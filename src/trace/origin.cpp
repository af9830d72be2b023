#include "trace/origin.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "support/text.hpp"

namespace distinit::cli {

std::string SourceLine::name() const {
  std::error_code error;
  const std::string relative = std::filesystem::relative(file, error);
  const bool is_near = !error && !relative.empty() && !relative.starts_with("..");
  return fmt::format("{}:{}", is_near ? relative : file, line);
}

std::string SourceLine::text() const {
  const auto index = static_cast<std::size_t>(line - first_line);
  return index < context.size() ? std::string(detail::trimmed(context[index])) : "";
}

}  // namespace distinit::cli
