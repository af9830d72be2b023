#include <cxxabi.h>
#include <fmt/format.h>

#include <distinit/collectives.hpp>

#include "collective/job.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace distinit {
namespace {

detail::Channel::Collective enter_broadcast(const Context& dist, detail::Call call, int root) {
  const std::string arguments = fmt::format("from rank {}", root);
  std::string failure;
  if (root < 0 || root >= dist.size()) {
    failure = fmt::format("broadcast: the root cannot be {}; use a rank from 0 to {}", root,
                          dist.size() - 1);
  }
  call.arguments = arguments;
  call.failure = failure;
  return detail::channel_of(dist).enter(call);
}

void work_then_enter(const Context& dist, detail::Call call, const std::function<void()>& work) {
  detail::refuse_in_child(call.kind);
  std::string failure;
  try {
    work();
  } catch (const detail::SharedError&) {
    // `work` made a collective call after all. The others have thrown this too, and are gone.
    throw;
  } catch (const std::exception& error) {
    failure = *error.what() != '\0' ? detail::without_own_name(error.what())
                                    : "an exception without a message";
    const auto* const ours = dynamic_cast<const Error*>(&error);
    call.failure_kind = ours != nullptr ? ours->kind() : ErrorKind::system;
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    failure = "an exception that is not a std::exception";
    call.failure_kind = ErrorKind::system;
  }
  call.failure = failure;
  detail::channel_of(dist).agree(call);
}

}  // namespace

void barrier(const Context& dist, Label label) {
  detail::channel_of(dist).agree({.kind = "barrier", .label = label});
}

void detail::broadcast(const Context& dist, std::span<std::byte> bytes, DType dtype, int root,
                       Label label) {
  const auto collective = enter_broadcast(dist,
                                          {.kind = "broadcast",
                                           .label = label,
                                           .dtype = dtype,
                                           .elements = bytes.size() / size_of(dtype)},
                                          root);
  channel_of(dist).broadcast(bytes, root);
}

void broadcast(const Context& dist, std::string& text, int root, Label label) {
  const auto collective =
      enter_broadcast(dist, {.kind = "broadcast of a string", .label = label}, root);
  detail::channel_of(dist).broadcast(text, root);
}

void on_rank_zero(const Context& dist, const std::function<void()>& work, Label label) {
  work_then_enter(dist, {.kind = "on_rank_zero", .label = label}, [&] {
    if (dist.rank() == 0) work();
  });
}

void on_every_rank(const Context& dist, const std::function<void()>& work, Label label) {
  work_then_enter(dist, {.kind = "on_every_rank", .label = label}, work);
}

}  // namespace distinit
