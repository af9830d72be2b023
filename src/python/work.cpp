#include "python/work.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "collective/channel.hpp"
#include "collective/host_result.hpp"
#include "device/gpu.hpp"
#include "python/backlog.hpp"
#include "support/buffer.hpp"
#include "support/fork.hpp"
#include "support/immortal.hpp"

namespace distinit::python {
namespace {

/// Unlike `Work::test`, it takes no lock and starts no deadline.
bool has_finished(const Work& work) {
  return work.operation() == nullptr || work.operation()->is_done;
}

std::atomic<std::uint64_t> works_made = 0;

}  // namespace

struct PendingWork::State {
  /// After a fault, MPI may still have a transfer of an operation that has ended with an error.
  [[nodiscard]] bool can_be_freed() const {
    return work.operation() == nullptr || (has_finished(work) && !detail::buffers_are_kept());
  }

  std::uint64_t start_order = works_made++;
  std::list<Array> arrays;
  detail::Buffer zeros;
  /// The progress thread may allocate the next two, so they must hold no Python object.
  std::shared_ptr<detail::HostResult> result;
  std::optional<detail::device::Memory> on_device;
  nb::dlpack::dtype dtype;
  std::vector<std::size_t> row_shape;
  std::size_t row_bytes = 1;
  Stream stream;
  /// The streams that wait for the operation, in place of the host.
  std::vector<Stream> waiting_streams;
  Work work;
};

namespace {

/// The operations whose Python object is gone. This registry is never destroyed, so their arrays
/// outlive the interpreter. The job finishes those operations when the process exits.
struct Dropped {
  /// Nothing that may take the GIL runs while this is held.
  std::mutex mutex;
  Backlog<const detail::Queue*, std::unique_ptr<PendingWork::State>> states;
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
  const State& state = *state_;
  dropped.states.add(state.work.operation()->queue, state.start_order, std::move(state_));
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
                                        std::size_t row_bytes, std::span<std::byte> offered) {
  state_->result = std::make_shared<detail::HostResult>();
  state_->result->offered = offered;
  state_->dtype = dtype;
  state_->row_shape = std::move(row_shape);
  state_->row_bytes = row_bytes;
  return state_->result->result();
}

detail::Destination PendingWork::device_result() { return {.fresh = &state_->on_device.emplace()}; }

void PendingWork::set_stream(Stream stream) { state_->stream = stream; }

void PendingWork::order_on_stream(Stream other_stream) {
  const detail::Operation* const operation = work().operation();
  if (operation == nullptr || !state_->stream) return;
  // The framework may reuse the arrays' memory in the order of the stream that has made them.
  state_->waiting_streams.push_back(state_->stream);
  if (other_stream && other_stream != state_->stream)
    state_->waiting_streams.push_back(other_stream);
  operation->channel->progress().allow_end_when_queued(*operation);
}

bool PendingWork::test() {
  bool is_done = false;
  {
    const GilReleased released;
    is_done = work().test();
  }
  if (is_done && !state_->waiting_streams.empty()) wait();
  free_finished();
  return is_done;
}

void PendingWork::wait() {
  if (work().operation() == nullptr) return;
  const std::vector<Stream> streams = state_->waiting_streams;
  {
    const GilReleased released;
    if (streams.empty()) work().wait();
    for (const Stream stream : streams) work().wait(static_cast<CUstream_st*>(handle_of(stream)));
  }
  free_finished();
}

void PendingWork::when_done(void (*callback)()) {
  const detail::Operation* const operation = work().operation();
  if (operation == nullptr) return callback();
  const GilReleased released;
  operation->channel->progress().when_done(*operation, callback);
}

nb::object PendingWork::result(bool as_tensor) {
  State& state = *state_;
  if (state.on_device) {
    {
      // So far only streams may have waited.
      const GilReleased released;
      work().wait();
    }
    const detail::Result host = state.result->result();
    state.on_device->move_to_host(host.resize(host.owner, state.on_device->bytes()));
    state.on_device.reset();
  }
  return array_over({state.result, state.result->bytes.data()}, result_shape(), state.dtype,
                    as_tensor);
}

std::vector<std::size_t> PendingWork::result_shape() const {
  const State& state = *state_;
  const std::size_t bytes = state.on_device ? state.on_device->bytes() : state.result->bytes.size();
  std::vector<std::size_t> shape{bytes / state.row_bytes};
  shape.insert(shape.end(), state.row_shape.begin(), state.row_shape.end());
  return shape;
}

void PendingWork::move_result(nb::handle out, Stream stream) {
  const Array array(out, "the result", Access::write, Memory::cuda);
  state_->on_device.value().move_to(array.data(), handle_of(stream));
}

nb::bytes PendingWork::result_bytes() const {
  return nb::bytes(state_->result->bytes.data(), state_->result->bytes.size());
}

Work& PendingWork::work() { return state_->work; }

void PendingWork::free_finished() {
  if (detail::is_child_process()) return;
  auto& dropped = detail::immortal<Dropped>();
  // It is declared first, so that it is destroyed after the mutex is released.
  std::vector<std::unique_ptr<State>> finished;
  const std::scoped_lock lock(dropped.mutex);
  finished = dropped.states.take_finished([](const auto& state) { return state->can_be_freed(); });
}

void log_errors_of_dropped() {
  if (detail::buffers_are_kept()) return;
  auto& dropped = detail::immortal<Dropped>();
  // Destroying these logs their errors, after the mutex is released.
  std::vector<Work> finished;
  const std::scoped_lock lock(dropped.mutex);
  dropped.states.for_each([&](const auto& state) {
    if (has_finished(state->work)) finished.push_back(std::move(state->work));
  });
}

void bind_work(nb::module_& module) {
  nb::enum_<detail::Mode>(module, "Mode")
      .value("blocking", detail::Mode::blocking)
      .value("asynchronous", detail::Mode::async);
  nb::class_<PendingWork>(module, "Work")
      .def("order_on_stream", &PendingWork::order_on_stream, nb::arg("other_stream").none())
      .def("test", &PendingWork::test)
      .def("wait", &PendingWork::wait)
      .def("result", &PendingWork::result, nb::arg("as_tensor"))
      .def("result_shape", &PendingWork::result_shape)
      .def("move_result", &PendingWork::move_result)
      .def("result_bytes", &PendingWork::result_bytes);
}

}  // namespace distinit::python
