#include "audit/tensor_list.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "audit/divergence.hpp"
#include "audit/hasher.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

bool shape_fits_data(const TensorView& tensor) {
  if (std::ranges::any_of(tensor.shape, [](std::int64_t size) { return size < 0; })) return false;
  if (std::ranges::count(tensor.shape, 0) > 0) return tensor.data.empty();
  std::size_t bytes = size_of(tensor.dtype);
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return false;
  }
  return bytes == tensor.data.size();
}

}  // namespace

std::string full_name(std::string_view label, std::string_view tensor) {
  return fmt::format("{}{}{}", label, label.empty() || tensor.empty() ? "" : "/", tensor);
}

std::string problem_with(std::string_view label, std::span<const TensorView> tensors) {
  for (const TensorView& tensor : tensors) {
    const std::string name = full_name(label, tensor.name);
    if (name.size() > max_tensor_name || tensor.shape.size() > max_dimensions) {
      return fmt::format("tensor {} is past the limits: a name of {} bytes, and {} dimensions",
                         in_quotes(name), max_tensor_name, max_dimensions);
    }
    const bool is_enumerator = tensor.dtype >= DType::boolean && tensor.dtype <= DType::float64;
    if (!is_enumerator) {
      return fmt::format("tensor {} has type number {}, which is no DType", in_quotes(name),
                         static_cast<int>(tensor.dtype));
    }
    if (!shape_fits_data(tensor)) {
      return fmt::format("tensor {} is {} but has {} of data; give the shape that the data has",
                         in_quotes(name), describe_form(tensor.dtype, tensor.shape),
                         counted(tensor.data.size(), "byte"));
    }
  }
  return {};
}

std::vector<Record> records_of(std::int64_t step, std::string_view label,
                               std::span<const TensorView> tensors, Wanted wanted) {
  std::vector<Record> records;
  records.reserve(tensors.size());
  for (const TensorView& tensor : tensors) {
    Record record{.step = step,
                  .name = full_name(label, tensor.name),
                  .dtype = tensor.dtype,
                  .shape = tensor.shape};
    Hasher hasher;
    if (wanted.statistics) {
      record.statistics =
          statistics_of(tensor.dtype, tensor.data, wanted.fingerprint ? &hasher : nullptr);
    } else if (wanted.fingerprint) {
      hasher.add(tensor.data);
    }
    record.fingerprint = hasher.result();
    records.push_back(std::move(record));
  }
  return records;
}

Fingerprint fingerprint_of_list(std::span<const Record> records) {
  Hasher hasher;
  for (const Record& record : records) hasher.add(identity_of(record));
  return hasher.result();
}

}  // namespace distinit::detail
