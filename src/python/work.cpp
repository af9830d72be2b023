#include "python/work.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "collective/queue.hpp"
#include "support/buffer.hpp"
#include "support/fork.hpp"
#include "support/immortal.hpp"

namespace distinit::python {
namespace {

/// Unlike `Work::test`, it takes no lock and starts no deadline.
bool has_finished(const Work& work) {
  return work.operation() == nullptr || work.operation()->is_done;
}

}  // namespace

struct PendingWork::State {
  /// The progress thread may allocate it, so it holds nothing of Python's.
  struct ResultMemory {
    detail::Buffer buffer;
    void* data = nullptr;
    std::size_t bytes = 0;

    static void* resize(void* owner, std::size_t bytes) {
      auto& memory = *static_cast<ResultMemory*>(owner);
      // An empty array needs an address too.
      memory.data = memory.buffer.room_for<std::byte>(std::max<std::size_t>(bytes, 1));
      memory.bytes = bytes;
      return memory.data;
    }
  };

  /// After a fault, MPI may still have a transfer of an operation that has ended with an error.
  [[nodiscard]] bool can_be_freed() const {
    return work.operation() == nullptr || (has_finished(work) && !detail::buffers_are_kept());
  }

  std::vector<Array> arrays;
  detail::Buffer zeros;
  std::shared_ptr<ResultMemory> result;
  nb::dlpack::dtype dtype;
  std::vector<std::size_t> row_shape;
  std::size_t row_bytes = 1;
  Work work;
};

namespace {

/// The operations whose Python object is gone. It is never destroyed, so that their arrays outlive
/// the interpreter: the job finishes them when the process exits.
struct Dropped {
  /// Nothing that may take the GIL runs while this is held.
  std::mutex mutex;
  std::list<std::unique_ptr<PendingWork::State>> states;
};

}  // namespace

PendingWork::PendingWork() : state_(std::make_unique<State>()) {}

PendingWork::PendingWork(PendingWork&&) noexcept = default;

PendingWork::~PendingWork() {
  if (!state_) return;
  if (state_->can_be_freed()) {
    // Logging an unseen error runs Python code, perhaps while an exception is being raised.
    const nb::error_scope raised;
    state_.reset();
    return;
  }
  if (detail::is_child_process()) {
    // The operation is the parent's, and the mutex may have been held when it forked.
    [[maybe_unused]] const State* const kept = state_.release();
    return;
  }
  auto& dropped = detail::immortal<Dropped>();
  const std::scoped_lock lock(dropped.mutex);
  dropped.states.push_back(std::move(state_));
}

const Array& PendingWork::keep(Array array) {
  return state_->arrays.emplace_back(std::move(array));
}

std::byte* PendingWork::zeros(std::size_t bytes) {
  auto* const start = state_->zeros.room_for<std::byte>(bytes);
  std::fill_n(start, bytes, std::byte{0});
  return start;
}

detail::Result PendingWork::expect_rows(nb::dlpack::dtype dtype, std::vector<std::size_t> row_shape,
                                        std::size_t row_bytes) {
  state_->result = std::make_shared<State::ResultMemory>();
  state_->dtype = dtype;
  state_->row_shape = std::move(row_shape);
  state_->row_bytes = row_bytes;
  return {state_->result.get(), State::ResultMemory::resize};
}

bool PendingWork::test() {
  bool is_done = false;
  {
    const GilReleased released;
    is_done = work().test();
  }
  free_finished();
  return is_done;
}

void PendingWork::wait() {
  if (work().operation() == nullptr) return;
  {
    const GilReleased released;
    work().wait();
  }
  free_finished();
}

nb::object PendingWork::result(bool as_tensor) const {
  const State& state = *state_;
  std::vector<std::size_t> shape{state.result->bytes / state.row_bytes};
  shape.insert(shape.end(), state.row_shape.begin(), state.row_shape.end());
  return array_over({state.result, state.result->data}, shape, state.dtype, as_tensor);
}

nb::bytes PendingWork::result_bytes() const {
  return nb::bytes(state_->result->data, state_->result->bytes);
}

Work& PendingWork::work() { return state_->work; }

void PendingWork::free_finished() {
  if (detail::is_child_process()) return;
  auto& dropped = detail::immortal<Dropped>();
  // It is declared first, so that it is destroyed after the mutex is released.
  std::list<std::unique_ptr<State>> finished;
  const std::scoped_lock lock(dropped.mutex);
  for (auto next = dropped.states.begin(); next != dropped.states.end();) {
    const auto state = next++;
    if ((*state)->can_be_freed()) finished.splice(finished.end(), dropped.states, state);
  }
}

void log_errors_of_dropped() {
  if (detail::buffers_are_kept()) return;
  auto& dropped = detail::immortal<Dropped>();
  // Destroying these logs their errors, after the mutex is released.
  std::vector<Work> finished;
  const std::scoped_lock lock(dropped.mutex);
  for (const auto& state : dropped.states) {
    if (has_finished(state->work)) finished.push_back(std::move(state->work));
  }
}

void bind_work(nb::module_& module) {
  nb::enum_<detail::Mode>(module, "Mode")
      .value("blocking", detail::Mode::blocking)
      .value("asynchronous", detail::Mode::async);
  nb::class_<PendingWork>(module, "Work")
      .def("test", &PendingWork::test)
      .def("wait", &PendingWork::wait)
      .def("result", &PendingWork::result)
      .def("result_bytes", &PendingWork::result_bytes);
}

}  // namespace distinit::python
