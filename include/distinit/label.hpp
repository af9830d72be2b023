#pragma once

#include <concepts>
#include <source_location>
#include <string>
#include <string_view>

namespace distinit {

/// Identifies a collective call, in error messages and in the check that all ranks make the same
/// call. Pass a name, or leave the argument out to use the caller's file and line.
class Label {
 public:
  // NOLINTBEGIN(google-explicit-constructor): callers write a bare string, or nothing.
  Label(std::source_location site = std::source_location::current()) noexcept : site_(site) {}

  template <std::convertible_to<std::string_view> Name>
  Label(const Name& name) noexcept : name_(name) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] std::string_view name() const noexcept { return name_; }
  [[nodiscard]] const std::source_location& site() const noexcept { return site_; }

 private:
  std::string_view name_;
  std::source_location site_;
};

namespace detail {

/// A copy of a `Label` that owns its name, and so can outlive the caller's string.
class StoredLabel {
 public:
  void assign(Label label) {
    name_.assign(label.name());
    site_ = label.site();
  }

  [[nodiscard]] Label get() const { return name_.empty() ? Label(site_) : Label(name_); }

 private:
  std::string name_;
  std::source_location site_;
};

}  // namespace detail
}  // namespace distinit
