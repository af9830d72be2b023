#include "runtime/notice_board.hpp"

#if __has_include(<pmix.h>)

#include <pmix.h>

#include <array>
#include <chrono>
#include <future>
#include <memory>
#include <optional>

#include "facts/shared_library.hpp"

namespace distinit::detail {
namespace {

/// Only the PMIx that MPI has started: starting it ourselves can break MPI_Init.
SharedLibrary running_pmix() {
  const SharedLibrary pmix = SharedLibrary::if_loaded("libpmix.so.2");
  return pmix.call("PMIx_Initialized") > 0 ? pmix : SharedLibrary::none();
}

// PMIx holds on to a request until it calls back, so the callback owns it.

struct Posting {
  std::string text;
  pmix_info_t info{};
};

struct Search {
  std::string key;
  std::array<char*, 2> key_list{key.data(), nullptr};
  std::promise<std::optional<std::string>> found{};
};

void on_posted(pmix_status_t /*status*/, void* posting) { delete static_cast<Posting*>(posting); }

void on_found(pmix_status_t /*status*/, pmix_pdata_t* data, std::size_t count, void* request) {
  const std::unique_ptr<Search> search(static_cast<Search*>(request));
  if (data == nullptr || count == 0 || data->value.type != PMIX_STRING)
    return search->found.set_value(std::nullopt);
  const char* const text = data->value.data.string;
  search->found.set_value(text != nullptr ? text : "");
}

}  // namespace

bool post_notice(const std::string& key, const std::string& text) {
  auto* const publish = running_pmix().find<decltype(PMIx_Publish_nb)>("PMIx_Publish_nb");
  if (publish == nullptr) return false;

  auto* const posting = new Posting{text};
  key.copy(posting->info.key, PMIX_MAX_KEYLEN);
  posting->info.value.type = PMIX_STRING;
  posting->info.value.data.string = posting->text.data();
  if (publish(&posting->info, 1, on_posted, posting) == PMIX_SUCCESS) return true;
  delete posting;
  return false;
}

Notices read_notices(const std::vector<std::string>& keys) {
  auto* const look_up = running_pmix().find<decltype(PMIx_Lookup_nb)>("PMIx_Lookup_nb");
  if (look_up == nullptr) return {};

  // One request a key, since Open MPI finds none if any is missing.
  std::map<std::string, std::future<std::optional<std::string>>> answers;
  for (const std::string& key : keys) {
    auto* const search = new Search{key};
    answers[key] = search->found.get_future();
    if (look_up(search->key_list.data(), nullptr, 0, on_found, search) == PMIX_SUCCESS) continue;
    delete search;
    return {};
  }
  Notices notices;
  for (auto& [key, answer] : answers) {
    // Without every answer, a rank that is there might pass for missing.
    if (answer.wait_for(std::chrono::seconds(2)) != std::future_status::ready) return {};
    if (auto text = answer.get()) notices[key] = *std::move(text);
  }
  return notices;
}

}  // namespace distinit::detail

#else

namespace distinit::detail {

bool post_notice(const std::string& /*key*/, const std::string& /*text*/) { return false; }

Notices read_notices(const std::vector<std::string>& /*keys*/) { return {}; }

}  // namespace distinit::detail

#endif
