#include "python/device.hpp"

#include <cstring>

namespace gangline {
namespace {

uintptr_t address(const void* data) { return reinterpret_cast<uintptr_t>(data); }
std::byte* pointer(nb::handle number) {
  return reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(number));
}

class PythonDevice final : public Device {
 public:
  explicit PythonDevice(nb::object object) : object_(std::move(object)) {}

  bool ready() override {
    const Visit visit(*this);
    return nb::cast<bool>(object_.attr("ready")());
  }

  void begin(Call& call) override {
    const Visit visit(*this);
    auto strided = [](const ArenaVector<View>& views) {
      nb::list indices;
      for (const View& view : views) {
        if (!view.contiguous) indices.append(view.index);
      }
      return indices;
    };
    const nb::object copies = object_.attr("begin")(strided(call.inputs), strided(call.outputs));
    for (auto* views : {&call.inputs, &call.outputs}) {
      for (View& view : *views) {
        if (!std::exchange(view.contiguous, true))
          view.data = pointer(copies[nb::int_(view.index)]);
      }
    }
  }

  void end(bool succeeded) override {
    const Visit visit(*this);
    // A signal handler may raise while copies are still in flight. A broken GPU raises every time.
    for (int attempt = 0; attempt < 3; ++attempt) {
      try {
        object_.attr("end")(succeeded);
        return;
      } catch (const nb::python_error&) {
        if (succeeded) throw;  // otherwise the call already has an error, which came first
      }
    }
  }

  std::byte* allocate(const View& result) override {
    const Visit visit(*this);
    nb::list shape;
    for (int64_t length : result.shape) shape.append(length);
    const char* dtype = kDtypeNames[size_t(result.dtype)].data();
    return pointer(object_.attr("allocate")(nb::tuple(shape), dtype));
  }

  void copy(std::byte* to, const std::byte* from, size_t size) override {
    const Visit visit(*this);
    object_.attr("copy")(address(to), address(from), size);
  }

  size_t stage(std::span<const Piece> pieces) override {
    const Visit visit(*this);
    nb::list described;
    for (const Piece& piece : pieces) {
      auto start = [&](const View* view) { return view ? address(view->data) + piece.offset : 0; };
      described.append(nb::make_tuple(start(piece.source), start(piece.target), piece.size));
    }
    return nb::cast<size_t>(object_.attr("stage")(described));
  }

  std::byte* open(size_t payload, size_t chunk) override {
    const Visit visit(*this);
    return pointer(object_.attr("open")(payload, chunk));
  }

  void close(size_t payload, size_t chunk) override {
    const Visit visit(*this);
    object_.attr("close")(payload, chunk);
  }

  // The two that set up windows may have to wait for the whole GPU. So Python only starts them, and
  // they are awaited in the way that can be ended.

  void offer_window(Dtype dtype, Op op, Buffer handle) override {
    {
      const Visit visit(*this);
      object_.attr("offer_window")(kDtypeNames[size_t(dtype)].data(), int(op));
    }
    await_ready();
    const Visit visit(*this);
    const auto answer = nb::cast<nb::bytes>(object_.attr("answer")());
    std::memcpy(handle.data(), answer.data(), std::min(handle.size(), answer.size()));
  }

  std::vector<std::byte*> map_windows(Bytes handles) override {
    {
      const Visit visit(*this);
      object_.attr("map_windows")(nb::bytes(handles.data(), handles.size()));
    }
    await_ready();
    const Visit visit(*this);
    std::vector<std::byte*> windows;
    const nb::object answer = object_.attr("answer")();
    for (nb::handle window : answer) windows.push_back(pointer(window));
    return windows;
  }

  void merge(std::span<const Stretch> stretches) override {
    const Visit visit(*this);
    object_.attr("merge")(nb::bytes(stretches.data(), stretches.size_bytes()));
  }

  void finish_work() override {
    const Visit visit(*this);
    object_.attr("finish_work")();
  }

 private:
  // Holds the GIL, and shows the call as waiting for its device from before it has the GIL.
  struct Visit {
    explicit Visit(Device& device) : busy((device.busy = true, device.busy)) {}
    ~Visit() { busy = false; }

    std::atomic<bool>& busy;
    WithGil gil;
  };

  const nb::object object_;
};

}  // namespace

std::unique_ptr<Device> python_device(nb::object object) {
  return std::make_unique<PythonDevice>(std::move(object));
}

}  // namespace gangline
