// Implements the option `strict`, which makes a known wrong result an error instead of a warning.

#include <distinit/detail/strict.hpp>
#include <mutex>
#include <set>
#include <string>

#include "collective/job.hpp"
#include "options/settings.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace distinit::detail {
namespace {

bool is_first_warning(Job& job, std::string_view topic) {
  struct WarnedTopics {
    std::mutex mutex;
    std::set<std::string> topics;
  };
  auto& warned = job.attachments.get<WarnedTopics>();
  const std::scoped_lock lock(warned.mutex);
  return warned.topics.emplace(topic).second;
}

}  // namespace

void refuse_if_strict(const Group& group, std::string_view topic, std::string_view message,
                      FoundBy found_by, ErrorKind kind) {
  const bool is_shared = found_by == FoundBy::all_ranks;
  const std::string text = is_shared ? std::string(message) : with_own_name(message);
  if (*group.job().options.strict) {
    if (is_shared)
      throw SharedError(kind, with_strict_hint(text), /*is_reporter=*/group.rank() == 0);
    throw Error(kind, with_strict_hint(text));
  }
  if ((!is_shared || group.rank() == 0) && is_first_warning(group.job(), topic))
    log_verbatim(LogLevel::warn, text);
}

}  // namespace distinit::detail
