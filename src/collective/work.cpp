#include <distinit/work.hpp>

#include "collective/channel.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"

// The public `Work`, which owns one `Operation`, and waits for it through the job's `Progress`.

namespace distinit {
namespace {

void throw_any_error(detail::Operation& operation) {
  if (!operation.error) return;
  operation.has_thrown = true;
  std::rethrow_exception(operation.error);
}

void wait_for_task(detail::Operation& operation) {
  try {
    if (!operation.is_done) operation.channel->progress().wait(operation);
  } catch (const detail::SharedError&) {
    // The job's fault is the operation's error too, so the destructor need not log it.
    operation.has_thrown = true;
    throw;
  }
  throw_any_error(operation);
}

void log_unseen_error(const detail::Operation& operation) noexcept {
  try {
    if (operation.error && !operation.has_thrown) std::rethrow_exception(operation.error);
  } catch (const std::exception& error) {
    log(LogLevel::error,
        "a Work failed, and was dropped without wait(): " + detail::without_own_name(error.what()));
  }
}

}  // namespace

Work::Work() noexcept = default;

Work::Work(std::unique_ptr<detail::Operation> operation) noexcept
    : operation_(std::move(operation)) {}

Work::Work(Work&&) noexcept = default;

Work& Work::operator=(Work&& other) noexcept {
  const Work replaced(std::exchange(operation_, std::move(other.operation_)));
  return *this;
}

Work::~Work() {
  if (!operation_) return;
  if (!detail::is_child_process() &&
      (operation_->is_done || operation_->channel->progress().wait_quietly(*operation_))) {
    log_unseen_error(*operation_);
    return;
  }
  // The job has failed, or this is a forked child. The queue still points to the operation and MPI
  // may still use its memory, so it is leaked on purpose.
  [[maybe_unused]] const auto* const kept = operation_.release();
}

bool Work::test() {
  if (!operation_) return true;
  if (!operation_->is_done && !operation_->channel->progress().test(*operation_)) return false;
  throw_any_error(*operation_);
  return true;
}

void Work::wait() {
  if (!operation_) return;
  wait_for_task(*operation_);
  if (operation_->left_on_gpu) operation_->left_on_gpu->wait();
}

void Work::wait(CUstream_st* stream) {
  if (!operation_) return;
  operation_->channel->progress().allow_end_when_queued(*operation_);
  wait_for_task(*operation_);
  if (operation_->left_on_gpu) operation_->left_on_gpu->precede(stream);
}

}  // namespace distinit
