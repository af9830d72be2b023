#include "collective/call.hpp"

#include <fmt/format.h>

#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// The name of the label's source file. The folder is left out, since it may differ between hosts.
std::string_view file_of(const Label& label) {
  const std::string_view path = label.site().file_name();
  return path.substr(path.rfind('/') + 1);
}

}  // namespace

std::uint64_t Call::signature() const {
  const std::uint64_t type = dtype ? static_cast<std::uint64_t>(*dtype) + 1 : 0;
  std::uint64_t hash = hash_of(kind, mixed(elements.value_or(0)) + type);
  hash = hash_of(arguments, hash_of(label.name(), hash));
  return same_site ? hash_of(file_of(label), hash + label.site().line()) : hash;
}

std::string Call::describe() const {
  std::string text(kind);
  if (!label.name().empty()) text += ' ' + in_quotes(label.name());
  if (dtype)
    text += fmt::format(" of {}{}", elements ? fmt::format("{} ", *elements) : "", name_of(*dtype));
  const std::string site = label.site().line() > 0
                               ? fmt::format("{}:{}", file_of(label), label.site().line())
                               : std::string(script_site);
  if (!arguments.empty()) text += fmt::format(", {}{}", arguments, site.empty() ? "" : ",");
  if (!site.empty()) text += " at " + site;
  return text;
}

std::string& script_site_of_thread() {
  thread_local std::string site;
  return site;
}

void StoredCall::assign(const Call& call) {
  call_ = call;
  label_.assign(call.label);
  call_.label = label_.get();
  call_.kind = kind_.assign(call.kind);
  call_.arguments = arguments_.assign(call.arguments);
  call_.script_site = script_site_.assign(call.script_site);
  call_.failure = failure_.assign(call.failure);
}

}  // namespace distinit::detail
