// What a CPU build of torch lacks before it accepts a CUDA tensor. This depends on torch's version.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

static const c10::Device GPU(c10::kCUDA, 0);

// torch's C++ side sees one device with one stream.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return GPU; }
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
static c10::impl::DeviceGuardImplRegistrar registered(c10::kCUDA, new Guard);

// Pinned memory is cut from one range of addresses, and is never given back.
static const size_t PINNED_BYTES = size_t(1) << 35;
static char* const pinned =
    (char*)mmap(nullptr, PINNED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

extern "C" bool is_pinned(const void* address) { return pinned <= address && address < pinned + PINNED_BYTES; }

struct PinnedAllocator : c10::Allocator {
  std::atomic<size_t> used = 0;
  c10::DataPtr allocate(size_t bytes) override { return {pinned + used.fetch_add(bytes / 512 * 512 + 512), c10::kCPU}; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
static PinnedAllocator pinned_allocator;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};
// torch has made its placeholder by now and never asks again, so ours is built in its place.
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
static Hooks* hooks = new ((void*)&at::detail::getCUDAHooks()) Hooks;

// Turns a new CPU tensor into a CUDA tensor over the same bytes.
extern "C" void label_as_cuda(c10::TensorImpl* tensor) {
  c10::Storage storage = tensor->storage();
  storage.mutable_data_ptr().unsafe_set_device(GPU);
  tensor->set_storage_keep_dtype(storage);
  tensor->_change_backend_component_keys(GPU);
}
