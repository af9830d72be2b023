#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <typeindex>
#include <utility>

namespace distinit::detail {

/// Lets a higher layer keep its state with a job or a group, whose class cannot name that layer's
/// types. It holds at most one object of each type, which lives as long as the job or group does.
class Attachments {
 public:
  /// Returns the `T`. The first call constructs it from `arguments`. Thread-safe.
  template <class T, class... Arguments>
  T& get(Arguments&&... arguments) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<void>& object = objects_[typeid(T)];
    if (!object) object = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    return *static_cast<T*>(object.get());
  }

 private:
  /// Recursive, since a constructor may ask for another attachment.
  std::recursive_mutex mutex_;
  std::map<std::type_index, std::shared_ptr<void>> objects_;
};

}  // namespace distinit::detail
