#include "trace/line.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <utility>

#include "support/text.hpp"

namespace distinit::cli {
namespace {

using LineJson = nlohmann::json;

constexpr int max_nesting = 16;
constexpr int max_traced_ranks = 1'000'000;

std::optional<DType> dtype_named(std::string_view name) {
  constexpr DType last_dtype = DType::float64;
  for (int index = static_cast<int>(last_dtype); index >= 0; --index) {
    if (name_of(static_cast<DType>(index)) == name) return static_cast<DType>(index);
  }
  return std::nullopt;
}

std::optional<Fingerprint> fingerprint_from(std::string_view hex) {
  if (hex.size() != 32) return std::nullopt;
  Fingerprint result;
  const char* const middle = &hex[16];
  if (std::from_chars(middle - 16, middle, result.high, 16).ptr != middle ||
      std::from_chars(middle, middle + 16, result.low, 16).ptr != middle + 16) {
    return std::nullopt;
  }
  return result;
}

bool within_limits(const TensorLine& line) {
  // The writer replaces each byte of a name that is not UTF-8 by the three bytes of U+FFFD.
  const Record& record = line.record;
  return line.call >= 0 && record.leaf >= Record::everywhere && record.rank >= Record::everywhere &&
         record.name.size() <= 3 * detail::max_tensor_name &&
         record.shape.size() <= detail::max_dimensions;
}

/// Consumes a line from its start. Each method returns false if the text is not as expected.
/// `before` is the literal text that must precede the value.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  bool skip(std::string_view literal) {
    if (!rest_.starts_with(literal)) return false;
    rest_.remove_prefix(literal.size());
    return true;
  }

  template <class Number>
  bool number(std::string_view before, Number& value) {
    if (!skip(before)) return false;
    const auto [end, error] =
        std::from_chars(std::to_address(rest_.begin()), std::to_address(rest_.end()), value);
    rest_.remove_prefix(end - std::to_address(rest_.begin()));
    return error == std::errc() && std::isfinite(value);
  }

  /// Reads numbers with commas between them, up to a closing bracket.
  template <class Number>
  bool numbers(std::string_view before, std::vector<Number>& values) {
    values.clear();
    if (!skip(before)) return false;
    for (std::string_view comma; !skip("]"); comma = ",") {
      if (!number(comma, values.emplace_back())) return false;
    }
    return true;
  }

  /// Reads printable ASCII without escapes, up to a closing quote.
  bool plain_text(std::string_view before, std::string_view& value) {
    if (!skip(before)) return false;
    const auto end = std::ranges::find_if(
        rest_, [](unsigned char c) { return c == '"' || c == '\\' || c < ' ' || c > '~'; });
    value = {rest_.begin(), end};
    rest_.remove_prefix(value.size());
    return skip("\"");
  }

 private:
  std::string_view rest_;
};

template <class Value>
Value checked(const LineJson& json, const char* key) {
  bool fits = false;
  if constexpr (std::integral<Value>) {
    fits = json.is_number_unsigned()
               ? std::in_range<Value>(json.get<std::uint64_t>())
               : json.is_number_integer() && std::in_range<Value>(json.get<std::int64_t>());
  } else {
    fits = std::floating_point<Value> ? json.is_number() : json.is_string();
  }
  if (!fits) throw std::invalid_argument(fmt::format("its \"{}\" has a wrong value", key));
  return json.get<Value>();
}

const LineJson& required(const LineJson& object, const char* key) {
  if (!object.contains(key)) throw std::invalid_argument(fmt::format("it has no \"{}\"", key));
  return object[key];
}

template <class Value>
Value member(const LineJson& object, const char* key) {
  return checked<Value>(required(object, key), key);
}

template <class Value>
std::vector<Value> list_member(const LineJson& object, const char* key) {
  const LineJson& list = required(object, key);
  if (!list.is_array()) throw std::invalid_argument(fmt::format("its \"{}\" is not a list", key));
  std::vector<Value> values;
  for (const LineJson& item : list) {
    // JSON has no NaN or infinity, so the tracer writes null for them.
    const bool is_nan = std::floating_point<Value> && item.is_null();
    values.push_back(checked<Value>(is_nan ? LineJson(std::nan("")) : item, key));
  }
  return values;
}

TraceHeader header_from(const LineJson& json) {
  TraceHeader header{.format = member<std::int64_t>(json, "format")};
  if (header.format > newest_trace_format) return header;
  if (header.format < 1) throw std::invalid_argument("its \"format\" has a wrong value");
  header.is_from_tracer = header.format >= 2 && member<std::string>(json, "writer") == "tracer";
  header.ranks = member<int>(json, "ranks");
  if (!header.is_from_tracer) {
    header.seed = member<std::string>(json, "seed");
  } else if (header.ranks < 1 || header.ranks > max_traced_ranks) {
    throw std::invalid_argument("its \"ranks\" has a wrong value");
  }
  header.has_sketches = header.is_from_tracer && required(json, "sketches") == true;
  header.layout = member<std::string>(json, "layout");
  if (json.contains("adapters_count_from"))
    header.adapters_count_from = member<int>(json, "adapters_count_from");

  // Each setting gets the values that it has in any group of ranks.
  std::map<std::string, std::set<std::string>> values;
  std::map<std::string, std::size_t> groups_with;
  const auto add_section = [&](const std::string& section, const LineJson& members) {
    if (!members.is_object()) return;
    for (const auto& item : members.items()) {
      const std::string key = fmt::format("{}.{}", section, item.key());
      values[key].insert(item.value().is_string() ? item.value().get<std::string>()
                                                  : item.value().dump());
      ++groups_with[key];
    }
  };
  const LineJson& groups = required(json, "groups");
  for (const LineJson& group : groups) {
    for (const auto& section : group.items()) add_section(section.key(), section.value());
  }
  for (const auto& [key, count] : groups_with) {
    if (count < groups.size()) values[key].insert("unset");
  }
  add_section("options", required(json, "options"));
  for (const auto& [key, all] : values) {
    header.settings[key] = fmt::format("{}", fmt::join(all, " or "));
  }
  return header;
}

TensorLine tensor_from(const LineJson& json) {
  const auto dtype = dtype_named(member<std::string>(json, "dtype"));
  const auto hash = fingerprint_from(member<std::string>(json, "fingerprint"));
  if (!dtype) throw std::invalid_argument("its \"dtype\" is unknown");
  if (!hash) throw std::invalid_argument("its \"fingerprint\" is not 32 hexadecimal digits");
  TensorLine line{.call = member<std::int64_t>(json, "call"),
                  .record = {.step = member<std::int64_t>(json, "step"),
                             .name = member<std::string>(json, "name"),
                             .dtype = *dtype,
                             .shape = list_member<std::int64_t>(json, "shape"),
                             .fingerprint = *hash,
                             .statistics = {.min = member<double>(json, "min"),
                                            .max = member<double>(json, "max"),
                                            .mean = member<double>(json, "mean"),
                                            .mean_abs = member<double>(json, "mean_abs"),
                                            .weighted = member<double>(json, "weighted")}}};
  if (json.contains("leaf")) {
    line.record.leaf = member<int>(json, "leaf");
    line.record.rank = member<int>(json, "rank");
  }
  if (json.contains("non_finite")) {
    line.record.statistics.non_finite = member<std::uint64_t>(json, "non_finite");
    line.record.statistics.first_non_finite = member<std::uint64_t>(json, "first_non_finite");
  }
  if (!within_limits(line)) throw std::invalid_argument("it is past the format's limits");
  return line;
}

TensorLine tracer_line_from(const LineJson& json, bool ends_step) {
  TensorLine line{.call = member<std::int64_t>(json, "call"),
                  .record = {.step = member<std::int64_t>(json, "step"),
                             .leaf = member<int>(json, "leaf"),
                             .rank = member<int>(json, "rank")}};
  TracerMembers& members = line.tracer.emplace();
  members.ends_step = ends_step;
  if (ends_step) {
    members.learning_rates = list_member<double>(json, "learning_rates");
    members.sample_digests = list_member<std::uint32_t>(json, "samples");
  } else {
    line.record.name = member<std::string>(json, "name");
    members.digest = member<std::uint64_t>(json, "digest");
    if (json.contains("sketch")) members.sketch = list_member<double>(json, "sketch");
  }
  if (!within_limits(line)) throw std::invalid_argument("it is past the format's limits");
  return line;
}

std::optional<SourceLine> source_line_from(const LineJson& origin, const char* key) {
  if (!origin.contains(key)) return std::nullopt;
  const LineJson& json = origin[key];
  return SourceLine{member<std::string>(json, "file"), member<int>(json, "line"),
                    member<int>(json, "first_line"), list_member<std::string>(json, "context")};
}

/// origin.hpp explains the members.
Origin origin_from(const LineJson& json) {
  const auto digests = list_member<std::uint64_t>(json, "digests");
  if (digests.size() != 2) throw std::invalid_argument("its \"digests\" has a wrong value");
  return {.step = member<std::int64_t>(json, "step"),
          .rank = member<int>(json, "rank"),
          .operator_name = member<std::string>(json, "operator"),
          .cause = {member<std::string>(json, "kind"), member<std::string>(json, "cause")},
          .place = source_line_from(json, "place"),
          .source = source_line_from(json, "source"),
          .entry = source_line_from(json, "entry"),
          .first_digests = {digests[0], digests[1]}};
}

Divergence divergence_from(const LineJson& json) {
  Divergence divergence{.step = member<std::int64_t>(json, "step"),
                        .tensor = member<std::string>(json, "name"),
                        .ranks = list_member<int>(json, "ranks"),
                        .message = member<std::string>(json, "message")};
  if (!required(json, "element").is_null()) {
    divergence.element = member<std::uint64_t>(json, "element");
  }
  return divergence;
}

}  // namespace

std::string TraceHeader::setting(const std::string& key) const {
  const auto entry = settings.find(key);
  return entry == settings.end() ? "unset" : entry->second;
}

TraceLine parse_trace_line(std::string_view text) try {
  const auto limit_nesting = [](int depth, LineJson::parse_event_t /*event*/, LineJson& /*value*/) {
    if (depth > max_nesting) {
      throw std::invalid_argument(fmt::format("it nests deeper than {} levels", max_nesting));
    }
    return true;
  };
  // A crashed file system can leave NUL bytes, which the parser would take for the end of the text.
  if (text.find('\0') != std::string_view::npos) return BadLine{"it holds a NUL byte"};
  const LineJson json = LineJson::parse(text, limit_nesting, /*allow_exceptions=*/false);
  if (!json.is_object()) return BadLine{"it is not a JSON object"};
  const auto type = member<std::string>(json, "type");
  const bool has_only_digest = json.contains("digest") && !json.contains("fingerprint");
  if (type == "tensor")
    return has_only_digest ? tracer_line_from(json, /*ends_step=*/false) : tensor_from(json);
  if (type == "step") return tracer_line_from(json, /*ends_step=*/true);
  if (type == "origin") return origin_from(json);
  if (type == "header") return header_from(json);
  if (type == "divergence") return divergence_from(json);
  if (type == "end") return EndLine{member<std::uint64_t>(json, "records")};
  return BadLine{fmt::format("its type {} is unknown", detail::in_quotes(type))};
} catch (const std::invalid_argument& error) {
  return BadLine{error.what()};
}

bool parse_tensor_line_as_written(std::string_view text, TensorLine& line) {
  Cursor cursor(text);
  Record& record = line.record;
  if (!cursor.number(R"({"type":"tensor","step":)", record.step) ||
      !cursor.number(R"(,"call":)", line.call)) {
    return false;
  }
  record.leaf = record.rank = Record::everywhere;
  if (cursor.skip(R"(,"leaf":)") &&
      !(cursor.number("", record.leaf) && cursor.number(R"(,"rank":)", record.rank))) {
    return false;
  }

  std::string_view name;
  if (!cursor.plain_text(R"(,"name":")", name)) return false;
  record.name = name;
  line.tracer.reset();
  if (cursor.skip(R"(,"digest":)")) {
    TracerMembers& members = line.tracer.emplace();
    return cursor.number("", members.digest) &&
           (!cursor.skip(R"(,"sketch":[)") || cursor.numbers("", members.sketch)) &&
           cursor.skip("}") && cursor.at_end() && within_limits(line);
  }

  std::string_view type_name;
  std::string_view hex;
  detail::Statistics& statistics = record.statistics = {};
  const bool whole =
      cursor.plain_text(R"(,"dtype":")", type_name) &&
      cursor.numbers(R"(,"shape":[)", record.shape) &&
      cursor.plain_text(R"(,"fingerprint":")", hex) &&
      cursor.number(R"(,"min":)", statistics.min) && cursor.number(R"(,"max":)", statistics.max) &&
      cursor.number(R"(,"mean":)", statistics.mean) &&
      cursor.number(R"(,"mean_abs":)", statistics.mean_abs) &&
      cursor.number(R"(,"weighted":)", statistics.weighted) && cursor.skip("}") && cursor.at_end();
  const auto dtype = dtype_named(type_name);
  const auto hash = fingerprint_from(hex);
  if (!whole || !dtype || !hash) return false;
  record.dtype = *dtype;
  record.fingerprint = *hash;
  return within_limits(line);
}

}  // namespace distinit::cli
