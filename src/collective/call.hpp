#pragma once

#include <cstdint>
#include <distinit/dtype.hpp>
#include <distinit/error.hpp>
#include <distinit/label.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace distinit::detail {

/// The description of one collective call. Before any data moves, the ranks compare its
/// `signature`, and so find calls that do not match. Error messages show it through `describe`. It
/// does not own its strings; `StoredCall` does.
struct Call {
  /// The public function, such as "allreduce_sum".
  std::string_view kind;
  /// The label's name is always compared. Its source line is compared only if `same_site` is set.
  Label label = "";
  bool same_site = false;
  std::optional<DType> dtype{};
  /// The number of elements. It is unset if the ranks may pass different numbers.
  std::optional<std::uint64_t> elements = 0;
  /// Whatever else must match, in words: "from rank 0", "8 leaves".
  std::string_view arguments{};
  /// An optional call is dropped if some ranks make another call. It then returns with its payload
  /// unchanged, and the other ranks' call goes on waiting.
  bool is_optional = false;
  /// Where a script has made the call, such as "train.py:12". It is shown, and never compared.
  std::string_view script_site{};

  /// Why this rank cannot go on with the call. If any rank gives a reason, every rank throws.
  std::string_view failure{};
  ErrorKind failure_kind = ErrorKind::input;

  /// A hash that is equal for calls that match.
  [[nodiscard]] std::uint64_t signature() const;
  /// Such as "allreduce_sum of 1024 float32 at train.cpp:40".
  [[nodiscard]] std::string describe() const;
};

/// The `script_site` of the asynchronous operations that this thread starts. A label cannot carry
/// it, since only the compiler can make a `std::source_location`.
[[nodiscard]] std::string& script_site_of_thread();

/// A copy of a `Call` that owns its strings. `assign` reuses their memory, so it rarely allocates.
class StoredCall {
 public:
  StoredCall() = default;
  StoredCall(const StoredCall&) = delete;
  StoredCall& operator=(const StoredCall&) = delete;

  void assign(const Call& call);
  [[nodiscard]] const Call& get() const { return call_; }

 private:
  Call call_;
  StoredLabel label_;
  std::string kind_, arguments_, script_site_, failure_;
};

}  // namespace distinit::detail
