// Publishes and looks up strings in the launcher's PMIx store, which works while MPI_Init is stuck.
// Without PMIx's header, both functions do nothing.

#include "runtime/pmix_store.hpp"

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

/// Returns the PMIx library only if MPI has started it, since starting it ourselves can break
/// MPI_Init.
SharedLibrary running_pmix() {
  const SharedLibrary pmix = SharedLibrary::if_loaded("libpmix.so.2");
  return pmix.call("PMIx_Initialized") > 0 ? pmix : SharedLibrary::none();
}

// PMIx holds on to a request until it calls back, so the callback owns it.

struct PublishRequest {
  std::string text;
  pmix_info_t info{};
};

struct LookupRequest {
  std::string key;
  std::array<char*, 2> key_list{key.data(), nullptr};
  std::promise<std::optional<std::string>> found{};
};

void on_published(pmix_status_t /*status*/, void* request) {
  delete static_cast<PublishRequest*>(request);
}

void on_found(pmix_status_t /*status*/, pmix_pdata_t* data, std::size_t count, void* request) {
  const std::unique_ptr<LookupRequest> lookup(static_cast<LookupRequest*>(request));
  if (data == nullptr || count == 0 || data->value.type != PMIX_STRING)
    return lookup->found.set_value(std::nullopt);
  const char* const text = data->value.data.string;
  lookup->found.set_value(text != nullptr ? text : "");
}

}  // namespace

bool pmix_publish(const std::string& key, const std::string& text) {
  auto* const publish = running_pmix().find<decltype(PMIx_Publish_nb)>("PMIx_Publish_nb");
  if (publish == nullptr) return false;

  auto* const request = new PublishRequest{text};
  key.copy(request->info.key, PMIX_MAX_KEYLEN);
  request->info.value.type = PMIX_STRING;
  request->info.value.data.string = request->text.data();
  if (publish(&request->info, 1, on_published, request) == PMIX_SUCCESS) return true;
  delete request;
  return false;
}

PmixValues pmix_lookup(const std::vector<std::string>& keys) {
  auto* const look_up = running_pmix().find<decltype(PMIx_Lookup_nb)>("PMIx_Lookup_nb");
  if (look_up == nullptr) return {};

  // Each key has its own request, since Open MPI fails a whole request if one of its keys is
  // missing.
  std::map<std::string, std::future<std::optional<std::string>>> answers;
  for (const std::string& key : keys) {
    auto* const lookup = new LookupRequest{key};
    answers[key] = lookup->found.get_future();
    if (look_up(lookup->key_list.data(), nullptr, 0, on_found, lookup) == PMIX_SUCCESS) continue;
    delete lookup;
    return {};
  }
  PmixValues values;
  for (auto& [key, answer] : answers) {
    // Without every answer, a rank that has arrived might be reported as missing.
    if (answer.wait_for(std::chrono::seconds(2)) != std::future_status::ready) return {};
    if (auto text = answer.get()) values[key] = *std::move(text);
  }
  return values;
}

}  // namespace distinit::detail

#else

namespace distinit::detail {

bool pmix_publish(const std::string& /*key*/, const std::string& /*text*/) { return false; }

PmixValues pmix_lookup(const std::vector<std::string>& /*keys*/) { return {}; }

}  // namespace distinit::detail

#endif
