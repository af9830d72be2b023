#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <typeindex>
#include <utility>

namespace distinit::detail {

/// State that higher layers keep with a job or a group, one object of each type.
class Attachments {
 public:
  /// The first call makes it from `arguments`. Safe from several threads.
  template <class T, class... Arguments>
  T& get(Arguments&&... arguments) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<void>& object = objects_[typeid(T)];
    if (!object) object = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    return *static_cast<T*>(object.get());
  }

 private:
  std::mutex mutex_;
  std::map<std::type_index, std::shared_ptr<void>> objects_;
};

}  // namespace distinit::detail
