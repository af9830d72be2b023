#include "audit/record.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <iterator>

#include "support/text.hpp"

namespace distinit::detail {

std::string describe_form(DType dtype, std::span<const std::int64_t> shape) {
  return fmt::format("{}[{}]", name_of(dtype), fmt::join(shape, ","));
}

std::string describe_non_finite(const Record& record) {
  const bool of_leaf = record.leaf != Record::everywhere;
  return fmt::format(
      "NaN or infinity at step {} in {}{}: {}, the first being element {}", record.step,
      in_quotes(record.name), of_leaf ? fmt::format(" of leaf {}", record.leaf) : "",
      counted(record.statistics.non_finite, "element"), record.statistics.first_non_finite);
}

std::string json_members(const Record& record) {
  std::string text;
  const auto end = std::back_inserter(text);
  if (record.leaf != Record::everywhere) {
    fmt::format_to(end, R"("leaf":{},"rank":{},)", record.leaf, record.rank);
  }
  fmt::format_to(end, R"("name":{},"dtype":"{}","shape":[{}],"fingerprint":"{}")",
                 json_string(record.name), name_of(record.dtype), fmt::join(record.shape, ","),
                 record.fingerprint.hex());
  const Statistics& statistics = record.statistics;
  fmt::format_to(end, R"(,"min":{},"max":{},"mean":{},"mean_abs":{},"weighted":{})", statistics.min,
                 statistics.max, statistics.mean, statistics.mean_abs, statistics.weighted);
  if (statistics.non_finite > 0) {
    fmt::format_to(end, R"(,"non_finite":{},"first_non_finite":{})", statistics.non_finite,
                   statistics.first_non_finite);
  }
  return text;
}

}  // namespace distinit::detail
