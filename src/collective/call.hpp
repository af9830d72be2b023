#pragma once

#include <cstdint>
#include <distinit/dtype.hpp>
#include <distinit/error.hpp>
#include <distinit/label.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace distinit::detail {

/// One collective call, as all ranks must make it.
struct Call {
  /// The public function, such as "allreduce_sum".
  std::string_view kind;
  /// Its name is compared. Its site is shown, and compared too if `same_site`.
  Label label = "";
  bool same_site = false;
  std::optional<DType> dtype{};
  /// Unset if ranks may differ in it.
  std::optional<std::uint64_t> elements = 0;
  /// Whatever else must match, in words: "from rank 0", "8 leaves".
  std::string_view arguments{};
  /// If some ranks make another call, this one returns with its payload as it was, and theirs goes
  /// on waiting.
  bool is_optional = false;
  /// Where a script has made the call, such as "train.py:12". It is shown, and never compared.
  std::string_view script_site{};

  /// Why this rank cannot go on with the call. If any rank gives a reason, every rank throws.
  std::string_view failure{};
  ErrorKind failure_kind = ErrorKind::input;

  /// Equal for calls that match.
  [[nodiscard]] std::uint64_t signature() const;
  /// Such as "allreduce_sum of 1024 float32 at train.cpp:40".
  [[nodiscard]] std::string describe() const;
};

/// The `script_site` of the asynchronous operations that this thread starts. A label cannot carry
/// it, since only the compiler can make a `std::source_location`.
[[nodiscard]] std::string& script_site_of_thread();

/// A call that outlives its caller's texts. Assigning allocates only for longer ones.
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
