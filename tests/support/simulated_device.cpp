// A torch device for a machine that has none. simulated_device.py builds it, and says what it catches.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <set>

namespace {
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::Stream;
constexpr auto TYPE = c10::DeviceType::PrivateUse1;
constexpr auto KEY = c10::DispatchKey::PrivateUse1;
constexpr int DEVICES = 2, STREAMS = 32;
constexpr uintptr_t AWAY = uintptr_t(1) << 52;  // added to each address, so that the host faults on it

struct Counts { int64_t kernels, h2d, d2h, h2d_bytes, d2h_bytes, blocking_copies, items, syncs, races; } counts;
auto& mutex = *new std::recursive_mutex;
#define LOCKED std::lock_guard<std::recursive_mutex> lock(mutex)

// Streams. Kernels run at once, and a clock says how much of each stream is known to have finished.
using Clock = std::array<int64_t, DEVICES * STREAMS>;
Clock host_clock, clocks[DEVICES * STREAMS];
thread_local DeviceIndex current = 0;
thread_local int current_stream[DEVICES];
int lane(Stream s) { return s.device_index() * STREAMS + s.id(); }
int lane(Device d) { return d.index() * STREAMS + current_stream[d.index()]; }
void merge(Clock& into, const Clock& from) {
  for (size_t i = 0; i < into.size(); i++) into[i] = std::max(into[i], from[i]);
}
int64_t tick(int on) { merge(clocks[on], host_clock); return ++clocks[on][on]; }

// A non-blocking copy of pinned memory is in flight until the host waits for it.
struct Flight { int on; int64_t time; Tensor host, values; bool to_host; };
auto& flights = *new std::vector<Flight>;
Tensor bytes_of(const Tensor& t) { return t.contiguous().reshape(-1).view(at::kByte); }
void free_what_streams_left();
void host_waits(const Clock& clock) {
  std::vector<Flight> landed;
  {
    LOCKED;
    merge(host_clock, clock);
    for (auto& f : std::exchange(flights, {})) (f.time <= host_clock[f.on] ? landed : flights).push_back(f);
    free_what_streams_left();
  }
  for (auto& f : landed)
    if (f.to_host) f.host.copy_(f.values);
    else counts.races += !bytes_of(f.host).equal(bytes_of(f.values));
}

// Memory: blocks are cached by size, as CUDA's are. The last pool is the pinned one.
struct Use { int on; int64_t time; size_t start, stop; bool writes; };
struct Block {
  char* bytes; size_t size; int pool, owner = 0;
  std::vector<Use> uses;        // that the host has not waited for
  std::set<int> recorded;       // by `record_stream`
  char* address() { return bytes + (pool < DEVICES ? AWAY : 0); }
};
struct Pool { int64_t allocated, reserved, peak, limit; };
Pool pools[DEVICES + 1] = {{0, 0, 0, 1LL << 34}, {0, 0, 0, 1LL << 34}, {0, 0, 0, 1LL << 40}};
auto& cache = *new std::array<std::multimap<size_t, Block*>, DEVICES + 1>;
auto& blocks = *new std::map<const char*, Block*>;  // by the address that torch sees
void empty_pool(int p) {
  LOCKED;
  for (auto [size, block] : std::exchange(cache[p], {})) {
    blocks.erase(block->address());
    munmap(block->bytes, size);
    pools[p].reserved -= size;
    delete block;
  }
}
// A freed block is used again at once, but for the streams that it was recorded on.
auto& freed = *new std::vector<Block*>;
void free_what_streams_left() {
  std::erase_if(freed, [](Block* block) {
    for (auto& use : block->uses) if (block->recorded.contains(use.on) && use.time > host_clock[use.on]) return false;
    pools[block->pool].allocated -= block->size;
    cache[block->pool].emplace(block->size, block);
    return true;
  });
}
// CUDA's allocator does this when it has no room, and before it empties its cache.
void wait_for_freed_blocks() {
  LOCKED;
  for (auto* waiting : std::vector(freed))
    for (int on : std::set(waiting->recorded)) host_waits(clocks[on]);
}
Block* take(int p, size_t size) {
  LOCKED;
  Block* block;
  if (!cache[p].contains(size) && pools[p].reserved + int64_t(size) > pools[p].limit) wait_for_freed_blocks();
  if (auto found = cache[p].find(size); found != cache[p].end()) {
    block = cache[p].extract(found).mapped();
  } else {
    if (pools[p].reserved + int64_t(size) > pools[p].limit) empty_pool(p);
    TORCH_CHECK_WITH(OutOfMemoryError, pools[p].reserved + int64_t(size) <= pools[p].limit,
                     "Device out of memory. Tried to allocate ", size, " bytes.");
    block = new Block{(char*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size, p};
    pools[p].reserved += size;
    blocks[block->address()] = block;
  }
  int owner = p < DEVICES ? lane(Device(TYPE, p)) : 0;
  if (std::exchange(block->owner, owner) != owner) block->uses.clear();  // CUDA has a cache for each stream
  block->recorded.clear();
  std::memset(block->bytes, 0xFF, size);  // NaN, and resident as pinned memory is
  pools[p].peak = std::max(pools[p].peak, pools[p].allocated += size);
  return block;
}
void give(void* address) {
  LOCKED;
  freed.push_back(blocks.at((char*)address));
  free_what_streams_left();
}
Block* block_at(const void* address) {
  LOCKED;
  auto at = blocks.upper_bound((const char*)address);
  return at != blocks.begin() && (--at, (const char*)address < at->first + at->second->size) ? at->second : nullptr;
}
bool is_pinned(const void* address) { auto* block = block_at(address); return block && block->pool == DEVICES; }

struct Memory : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, Device(TYPE, current)};
    auto* block = take(current, (size + 511) / 512 * 512);
    return {block->address(), block->address(), give, Device(TYPE, current)};
  }
  void copy_data(void* to, const void* from, size_t n) const override {
    if (n) std::memcpy((char*)to - AWAY, (const char*)from - AWAY, n);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    wait_for_freed_blocks();
    for (int p = 0; p < DEVICES; p++) empty_pool(p);
  }
  void recordStream(const c10::DataPtr& data, Stream s) override {
    LOCKED;
    if (auto* block = block_at(data.get()); block && block->owner != lane(s)) block->recorded.insert(lane(s));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex d) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = pools[d].allocated;
    stats.allocated_bytes[0].peak = pools[d].peak;
    stats.reserved_bytes[0].current = pools[d].reserved;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex d) override { pools[d].peak = pools[d].allocated; }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex d) override {
    return {pools[d].limit - pools[d].reserved, pools[d].limit};
  }
} memory;

struct Pinned : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, Device(at::kCPU)};
    auto* block = take(DEVICES, c10::llvm::PowerOf2Ceil(size));  // as torch's own does by default
    return {block->bytes, block->bytes, give, Device(at::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool record_event(void*, void*, Stream) override { return true; }
  void empty_cache() override { empty_pool(DEVICES); }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
} pinned;

struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream stream(Device d, int id) { return Stream(Stream::UNSAFE, Device(TYPE, d.has_index() ? d.index() : current), id); }
  c10::DeviceType type() const override { return TYPE; }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Device getDevice() const override { return {TYPE, current}; }
  void setDevice(Device d) const override { TORCH_CHECK(d.index() < DEVICES, "invalid device ordinal"); uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Stream getStream(Device d) const override { return stream(d, current_stream[d.has_index() ? d.index() : current]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override { static int n; return stream(d, 1 + n++ % (STREAMS - 1)); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override { return stream(s.device(), std::exchange(current_stream[s.device_index()], s.id())); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete (Clock*)event; }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    LOCKED;
    delete (Clock*)*event;
    *event = new Clock(clocks[lane(s)]);
  }
  void block(void* event, const Stream& s) const override { LOCKED; if (event) merge(clocks[lane(s)], *(Clock*)event); }
  bool queryEvent(void* event) const override { if (event) host_waits(*(Clock*)event); return true; }
  bool queryStream(const Stream& s) const override { host_waits(clocks[lane(s)]); return true; }
  void synchronizeEvent(void* event) const override { counts.syncs++; queryEvent(event); }
  void synchronizeStream(const Stream& s) const override { counts.syncs++; queryStream(s); }
  void synchronizeDevice(DeviceIndex d) const override {
    counts.syncs++;
    for (int i = 0; i < STREAMS; i++) queryStream(stream(Device(TYPE, d), i));
  }
};

struct Generator : at::CPUGeneratorImpl {
  explicit Generator(DeviceIndex d) { device_ = Device(TYPE, d < 0 ? current : d); key_set_ = c10::DispatchKeySet(KEY); }
};
at::Generator& default_generator(DeviceIndex d) {
  static auto* all = new std::array<at::Generator, DEVICES>{at::make_generator<Generator>(0), at::make_generator<Generator>(1)};
  return (*all)[d < 0 ? current : d];
}

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto fresh = memory.allocate(size);
  memory.copy_data(fresh.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void setCurrentDevice(DeviceIndex d) const override { current = d; }
  DeviceIndex exchangeDevice(DeviceIndex d) const override { return d < 0 ? current : std::exchange(current, d); }
  DeviceIndex maybeExchangeDevice(DeviceIndex d) const override { return exchangeDevice(d); }
  Device getDeviceFromPtr(void* p) const override { return Device(TYPE, block_at(p) ? block_at(p)->pool : current); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  const at::Generator& getDefaultGenerator(DeviceIndex d) const override { return default_generator(d); }
  at::Generator getNewGenerator(DeviceIndex d) const override { return at::make_generator<Generator>(d); }
  void resizePrivateUse1Bytes(const c10::Storage& s, size_t size) const override { resize_storage(s, size); }
};

// Kernels are the CPU's, run on a second name for the same bytes.
bool ours(const Tensor& t) { return t.defined() && t.device().type() == TYPE; }
Tensor on_host(const Tensor& t) {
  auto& storage = t.storage();
  char* bytes = storage.data() ? (char*)storage.data() - (ours(t) ? AWAY : 0) : nullptr;
  TORCH_CHECK(bytes || !t.numel(), "illegal memory access: this tensor's storage was freed");
  auto* keep = new c10::Storage(storage);
  c10::DataPtr pointer(bytes, keep, [](void* p) { delete (c10::Storage*)p; }, at::kCPU);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, storage.nbytes(), std::move(pointer)), c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}
Tensor use(const Tensor& t, bool writes) {
  LOCKED;
  if (auto* block = block_at(writes ? t.storage().mutable_data() : t.storage().data())) {
    int on = lane(t.device());
    auto now = tick(on);
    size_t start = (const char*)t.storage().data() - block->address() + t.storage_offset() * t.itemsize();
    Use ours{on, now, start, start + at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize()), writes};
    std::erase_if(block->uses, [&](Use& use) {
      bool is_over = use.time <= host_clock[use.on], overlaps = use.start < ours.stop && ours.start < use.stop;
      counts.races += overlaps && (writes || use.writes) && clocks[on][use.on] < use.time;
      return is_over || (use.on == on && use.start == ours.start && use.stop == ours.stop && use.writes == writes);
    });
    block->uses.push_back(ours);
  }
  return on_host(t);
}
Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &memory, c10::DispatchKeySet(KEY), c10::dtype_or_default(dtype));
}
Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &memory, c10::DispatchKeySet(KEY), c10::dtype_or_default(dtype), format);
}
void fit_storage(const Tensor& t) {
  auto needed = at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  if (t.numel() && needed > t.storage().nbytes()) resize_storage(t.storage(), needed);
}
const Tensor& resize_in_place(const Tensor& t, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return fit_storage(t), t;
}
Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  at::AutoDispatchBelowADInplaceOrView below;
  if (!to.numel()) return to;
  Tensor source = ours(from) ? use(from, false) : on_host(from), target = ours(to) ? use(to, true) : on_host(to);
  if (ours(from) && ours(to)) return counts.kernels++, target.copy_(source), to;
  bool to_host = ours(from);
  int on = lane((to_host ? from : to).device());
  (to_host ? counts.d2h : counts.h2d)++;
  (to_host ? counts.d2h_bytes : counts.h2d_bytes) += to.nbytes();
  if (non_blocking && is_pinned((to_host ? to : from).storage().data())) {
    LOCKED;
    flights.push_back({on, tick(on), to_host ? target : source, source.clone(), to_host});
    if (to_host) return to;
  } else if (to_host || !non_blocking) {
    counts.blocking_copies++;
    host_waits(clocks[on]);
  }
  return target.copy_(source), to;
}
template <class F> void each_tensor(c10::IValue& value, F f) {
  if (value.isTensor()) {
    value = f(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++)
      if (list.get(i).isTensor()) list.set(i, f(list.get(i).toTensor()));
    value = list;
  }
}
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below;
  auto& schema = op.schema();
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  std::vector<std::pair<Tensor, Tensor>> written;
  auto count = schema.arguments().size();
  for (size_t i = 0; i < count; i++) {
    auto& value = (*stack)[stack->size() - count + i];
    auto* alias = schema.arguments()[i].alias_info();
    bool writes = alias && alias->isWrite(), is_index = schema.arguments()[i].name() == "indices";
    if (value.isDevice()) value = Device(at::kCPU);
    if (value.isGenerator()) generator = value.toGenerator(), value = c10::IValue();
    each_tensor(value, [&](Tensor t) {
      if (!t.defined() || (t.is_cpu() && !writes && (!t.dim() || is_index))) return t;
      TORCH_CHECK(ours(t) && t.device() == device.value_or(t.device()),
                  "Expected all tensors to be on the same device, but ", schema.name(), " got one on ", t.device());
      device = t.device();
      Tensor host = writes && !t.numel() ? at::empty(t.sizes(), t.options().device(at::kCPU)) : use(t, writes);
      if (writes) written.emplace_back(t, host);
      return host;
    });
  }
  Device where = device.value_or(Device(TYPE, current));
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    at::Generator own = generator.value_or(default_generator(where.index())), cpu = at::detail::getDefaultCPUGenerator();
    TORCH_CHECK(own.device().type() == TYPE, "Expected a generator on ", where, ", but found ", own.device());
    auto saved = cpu.get_state();
    cpu.set_state(own.get_state());
    op.callBoxed(stack);
    own.set_state(cpu.get_state());
    cpu.set_state(saved);
  } else {
    op.callBoxed(stack);
  }
  for (auto& [t, host] : written)
    if (t.sizes() != host.sizes()) use(resize_in_place(t, host.sizes(), {}), true).copy_(host);
  bool waits = schema.name() == "aten::nonzero" || schema.name() == "aten::masked_select";
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++) {
    waits |= (*stack)[i].isScalar() && device;
    each_tensor((*stack)[i], [&](Tensor host) {
      if (!host.defined()) return host;
      for (auto& [t, same] : written) if (same.is_same(host)) return t;
      bool dense = host.is_non_overlapping_and_dense();
      Tensor t = dense ? empty_strided(host.sizes(), host.strides(), host.scalar_type(), {}, where, {})
                       : empty(host.sizes(), host.scalar_type(), {}, where, {}, {});
      return use(t, true).copy_(host), t;
    });
  }
  if (waits) counts.items++, host_waits(clocks[lane(where)]);
  else counts.kernels++;
}
void only_a_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}
void record_stream(Tensor& t, Stream s) { memory.recordStream(t.storage().data_ptr(), s); }
// As with CUDA, `model.to` then moves each parameter in place, and tied weights stay tied.
bool can_replace_data(const Tensor& a, const Tensor& b) {
  auto dense = [](const Tensor& t) { return t.layout() == at::kStrided && (t.is_cpu() || ours(t)); };
  auto in_python = [](const Tensor& t) { return t.key_set().has(c10::DispatchKey::Python); };
  return a.key_set() == b.key_set() || (dense(a) && dense(b) && !in_python(a) && !in_python(b));
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<kernel>()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_in_place);
  m.impl("_copy_from", copy);
  m.impl("record_stream", record_stream);
  m.impl("_has_compatible_shallow_copy_type", can_replace_data);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                    "set_.source_Storage", "set_.source_Tensor", "set_.source_Storage_storage_offset"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<only_a_view>());
  for (auto name : {"convolution", "convolution_backward", "_foreach_copy_", "native_layer_norm", "native_group_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}
}  // namespace

extern "C" {
void sim_register() {
  c10::SetAllocator(TYPE, &memory);
  at::setHostAllocator(TYPE, &pinned);
  c10::impl::registerDeviceGuard(TYPE, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}
void* sim_counts() { return &counts; }
void* sim_pools() { return pools; }
void sim_seed(int d, uint64_t seed) { default_generator(d).set_current_seed(seed); }
void sim_rng_state(int d, void* bytes, bool sets) {
  auto state = default_generator(d).get_state();
  sets ? std::memcpy(state.data_ptr(), bytes, state.nbytes()) : std::memcpy(bytes, state.data_ptr(), state.nbytes());
  if (sets) default_generator(d).set_state(state);
}
}
