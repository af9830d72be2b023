#pragma once

#include <coroutine>
#include <cstddef>
#include <exception>
#include <utility>

namespace distinit::detail {

/// What one poll has achieved. `advanced` means that the work has moved on, but has not finished.
enum class PollResult { blocked, advanced, done };

/// A coroutine that runs only while it is polled. Each collective is written once, as sequential
/// code that awaits other tasks or `until(condition)`. A blocking call, `Work::test` and the
/// progress thread all run it in the same way, by calling `poll`.
///
/// A task starts at its first poll, so whatever it takes by reference must outlive it. An exception
/// goes to the caller of `poll`, and cannot be caught by an awaiting task.
class [[nodiscard]] Task {
 public:
  struct promise_type {  // NOLINT(readability-identifier-naming): the language asks for this name.
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    static void return_void() noexcept {}
    void unhandled_exception() noexcept { error = std::current_exception(); }

    /// Frames are recycled, so that a repeated collective allocates nothing.
    static void* operator new(std::size_t bytes);  // NOLINT(misc-new-delete-overloads): sized.
    static void operator delete(void* frame, std::size_t bytes) noexcept;

    /// Polls what the task is waiting for.
    PollResult (*poll)(void* awaiter) = nullptr;
    void* awaiter = nullptr;
    std::exception_ptr error;
  };
  using Handle = std::coroutine_handle<promise_type>;

  /// Suspends a task until `Poll` returns `PollResult::done`.
  template <class Poll>
  class Awaiter {
   public:
    explicit Awaiter(Poll poll) : poll_(poll) {}

    [[nodiscard]] bool await_ready() { return poll_() == PollResult::done; }
    void await_suspend(Handle task) noexcept {
      task.promise().awaiter = this;
      task.promise().poll = [](void* self) { return static_cast<Awaiter*>(self)->poll_(); };
    }
    static void await_resume() noexcept {}

   private:
    Poll poll_;
  };

  Task() noexcept = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  /// Runs the task until it would have to wait. Do not call this after the task is done or has
  /// thrown.
  PollResult poll() {
    const promise_type& promise = handle_.promise();
    const PollResult awaited =
        promise.poll != nullptr ? promise.poll(promise.awaiter) : PollResult::done;
    if (awaited != PollResult::done) return awaited;
    handle_.resume();
    if (promise.error) std::rethrow_exception(promise.error);
    return handle_.done() ? PollResult::done : PollResult::advanced;
  }

  auto operator co_await() && noexcept {
    return Awaiter([this] { return poll(); });
  }

 private:
  explicit Task(Handle handle) noexcept : handle_(handle) {}

  Handle handle_;
};

/// `co_await until(is_ready)` suspends a task until `is_ready()` returns true. `is_ready` must be
/// trivially destructible, since GCC 12 may destroy a lambda in such an expression twice.
[[nodiscard]] auto until(auto is_ready) {
  static_assert(std::is_trivially_destructible_v<decltype(is_ready)>);
  return Task::Awaiter([is_ready] { return is_ready() ? PollResult::done : PollResult::blocked; });
}

}  // namespace distinit::detail
