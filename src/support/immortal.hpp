#pragma once

#include <mutex>
#include <utility>

namespace distinit::detail {

/// Returns a process-wide `T`, one for each `Tag`. The object is never destroyed, because teardown
/// runs among the destructors of statics, and other threads may outlive those destructors.
template <class T, class Tag = T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

/// A value behind a mutex, which threads copy in and out.
template <class T>
class Guarded {
 public:
  [[nodiscard]] T load() const {
    const std::scoped_lock lock(mutex_);
    return value_;
  }

  void store(T value) {
    const std::scoped_lock lock(mutex_);
    std::swap(value_, value);
  }

 private:
  mutable std::mutex mutex_;
  T value_{};
};

}  // namespace distinit::detail
