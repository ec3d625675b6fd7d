// No kernel is used before it has compiled and agreed with the CPU. One that fails falls back to the next
// variant. Variants that should round alike must also give the same bits, or `batch_dependence` says so.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "gpu/gpu_backend.h"
#include "gpu/probes.h"

namespace llamacore {

// Calls test(a back end of its own), since this one may be in a step. Returns the fault, or nothing.
template <class Test>
std::string GpuBackend::self_test(const std::string& what, const Test& test) {
  std::string fault;
  try {
    GpuBackend tester(device_, {options_.tuned, GpuOptions::kNever, 1}, nullptr);
    tester.info_.units = 16;  // so that a small problem is split, on any device
    tester.formats_ = formats_;
    test(tester);
  } catch (const DeviceError& error) {
    fault = text("the kernel for ", what, " failed: ", error.what());
  } catch (const OutOfMemoryError& error) {
    fault = error.what(), short_of_memory_ = true;
  }
  checks_.emplace_back(what, fault);
  return fault;
}

// On a tester. Runs a check unless the device has passed it before, and returns its bits, if it has any.
template <class Probe>
uint64_t GpuBackend::check_once(const std::string& name, const Probe& check) {
  vectors_.clear();  // they are found by their addresses, which an earlier check's may have had
  return device_.test_once(name, [&]() -> uint64_t {
    if constexpr (std::is_void_v<decltype(check())>) {
      return check(), 0;
    } else {
      return check();
    }
  });
}

namespace {

std::optional<Obstacle> as_obstacle(const std::string& fault) {
  return fault.empty() ? std::nullopt : std::optional(Obstacle{Obstacle::kFaultyKernel, fault});
}

}  // namespace

// For an operation that has no variants. `options` has all else that its kernels are compiled for.
template <class Test>
std::optional<Obstacle> GpuBackend::operation_fault(const std::string& what, const std::string& options,
                                                    const Test& test) {
  const std::string name = text(what, options, info_.ptx);
  if (!operations_.contains(name)) {
    operations_[name] = self_test(
        what, [&](GpuBackend& tester) { tester.check_once(name, [&] { test(tester, *reference_); }); });
  }
  return as_obstacle(operations_[name]);
}

// The first variant for which test(tester, variant, kernel) passes, and returns its bits. `verdicts` keeps
// each from a second test.
template <class Variant, class Test>
GpuBackend::Selected<Variant> GpuBackend::first_passing(const std::string& what,
                                                        const std::vector<Variant>& variants,
                                                        std::map<std::string, Selected<Variant>>& verdicts,
                                                        const Test& test) {
  for (const Variant& variant : variants) {
    const auto [verdict, untested] = verdicts.try_emplace(variant.name);
    Selected<Variant>& passed = verdict->second;
    if (untested) {
      self_test(text(what, " (", variant.name, ")"), [&](GpuBackend& tester) {
        Kernel& kernel = device_.kernel(variant.program);
        const uint64_t bits = test(tester, variant, kernel);
        passed = {variant, &kernel, bits};
      });
    }
    if (passed.kernel != nullptr) return passed;
  }
  return {};
}

void GpuBackend::note_difference(const std::string& what) {
  if (difference_.empty()) difference_ = text("this device's kernels for ", what, " round differently");
}

std::string GpuBackend::batch_dependence() const {
  const std::scoped_lock lock(mutex_);
  return sgemm_ ? "CLBlast multiplies prompts" : difference_;
}

std::optional<Obstacle> GpuBackend::row_fault() {
  std::optional<Obstacle> fault = operation_fault("norms and activations", "", check_rows);
  if (!fault && !std::exchange(sgemm_chosen_, true)) choose_sgemm();
  return fault;
}

GpuBackend::FormatKernels GpuBackend::test_format(const Format& format) {
  FormatKernels out;
  const TileFormat& tiles = tile_format(format);
  const auto rows = [&](Backend& tester, Backend& reference) { check_gather(tester, reference, format); };
  if (const auto fault = operation_fault(text("rows of ", format.name), "", rows)) out.fault = fault->reason;
  std::map<std::string, MatmulChoice> verdicts;
  const auto test = [&](GpuBackend& tester, const MatmulVariant& variant, Kernel& kernel) {
    tester.formats_[format.type()].matmuls.fill({variant, &kernel});
    const std::string name = text(format.name, variant.program.key());
    tester.check_once(name, [&] { check_matmuls(tester, *reference_, format, variant.tokens + 1); });
    return tester.check_once(text(name, "bits"), [&] { return matmul_bits(tester, format); });
  };
  const std::string what = text(format.name, " matmuls");
  std::array<std::vector<MatmulVariant>, kTokenBuckets> variants;
  std::vector<Program> best;
  for (size_t i = 0; i < kTokenBuckets; ++i) {
    for (MatmulVariant& variant : variants[i] = matmul_variants(i, tiles, info_))
      variant.program.defines += tiles.defines();
    best.push_back(variants[i][0].program);
  }
  device_.compile_ahead(best);
  for (size_t i = 0; i < kTokenBuckets && out.fault.empty(); ++i) {
    out.matmuls[i] = first_passing(what, variants[i], verdicts, test);
    if (out.matmuls[i].kernel == nullptr) out.fault = faults().back();
    if (out.fault.empty() && out.matmuls[i].bits != out.matmuls[0].bits) note_difference(what);
  }
  return out;
}

GpuBackend::HeadKernels GpuBackend::test_heads(const Attention& attention, CacheTypes types) {
  HeadKernels out;
  const HeadShape shape(attention, types);
  const std::string what =
      text(attention.latent ? "latent " : "", attention.sparse ? "sparse " : "", "attention with heads of ",
           attention.query_size(), " and keys of ", shape.key_bits, " bits");
  std::map<std::string, AttentionChoice> verdicts;
  const std::array variants{attention_variants(false, shape, info_), attention_variants(true, shape, info_)};
  device_.compile_ahead(std::array{variants[0][0].program, variants[0][0].fold, variants[1][0].program});
  // More than a tile of any variant. They all get the same problem, so that their bits can be compared.
  const int tokens = std::max<int>(variants[1][0].queries, MOST_QUERIES) / shape.group + 1;
  const auto test = [&](GpuBackend& tester, const AttentionVariant& variant, Kernel& kernel) {
    const bool nvidia = info_.ptx != 0;
    out.store = &device_.kernel({"store", nvidia ? LANES : 128, shape.defines(info_), nvidia});
    const bool many = variant.kind == AttentionVariant::kManyOnTensorCores;
    if (many) out.queries = &device_.kernel({"mma_queries", 4 * LANES, variant.program.defines, true});
    (tester.heads_[shape] = out).attention.fill({variant, &kernel});
    const auto check = [&](int units) {
      tester.info_.units = units;
      const std::string name = text(what, attention.value_size, ",", shape.value_bits, ",", shape.group, ",",
                                    units, info_.ptx, variant.program.key());
      return tester.check_once(
          name, [&] { return check_attention(tester, *reference_, attention, types, tokens); });
    };
    const uint64_t split = check(tester.info_.units);
    if (!many && check(0) != split) note_difference(what);
    return split;
  };
  for (const int many : {0, 1}) {
    out.attention[many] = first_passing(what, variants[many], verdicts, test);
    if (out.attention[many].kernel == nullptr) out.fault = faults().back();
  }
  // A context may bring a new type of cache at any time, which must not take away what was promised.
  if (out.fault.empty() && out.attention[1].bits != out.attention[0].bits)
    out.attention[1] = out.attention[0];
  return out;
}

// The kernel for whole heads is used only if it gives the bits of that for strips.
GpuBackend::DeltaKernels GpuBackend::test_delta(const DeltaRule& net) {
  const auto test = [&](bool whole_heads, uint64_t& bits) {
    DeltaKernels kernels;
    const std::string what = text("delta nets with heads of ", net.head_size, whole_heads ? "" : " (strips)");
    const std::string fault = self_test(what, [&](GpuBackend& tester) {
      tester.deltas_[delta_options(net)] = kernels = compile_delta(net, whole_heads);
      bits = tester.check_once(text(what, delta_options(net), info_.ptx),
                               [&] { return check_delta_rule(tester, *reference_, net); });
    });
    kernels.fault = fault;
    return kernels;
  };
  std::array<uint64_t, 2> bits{};
  DeltaKernels strips = test(false, bits[0]);
  if (!strips.fault.empty()) return strips;
  const DeltaKernels best = test(true, bits[1]);
  return best.fault.empty() && bits[0] == bits[1] ? best : strips;
}

// The verdict is kept on disk. It takes seconds, and another one would change the results' last bits.
void GpuBackend::choose_sgemm() {
  const bool forced = options_.sgemm == GpuOptions::kAlways;
  const std::string key = "faster product, version 1";
  if (!forced && (options_.sgemm == GpuOptions::kNever || info_.tensor_cores)) return;
  const std::string verdict = forced ? "library" : device_.recall(key);
  if (verdict == "own") return;
  if (const std::string missing = device_.sgemm_obstacle(); !missing.empty()) {
    if (forced) fail<DeviceError>(missing);
    return;
  }
  const Format& format = format_named("Q4_0");
  const bool known = verdict == "library";
  if (!known && obstacle(format)) return;
  const std::string fault = self_test("matmuls in CLBlast", [&](GpuBackend& tester) {
    const int size = info_.gpu ? 4096 : 512;
    const double own = known ? 0 : time_matmul(tester, size, 256);
    tester.sgemm_ = true;
    check_matmuls(tester, *reference_, format, 2 * kBucketTokens[1]);
    sgemm_ = known || time_matmul(tester, size, 256) < own;
  });
  if (forced && !fault.empty()) fail<DeviceError>(fault);
  if (!known && !short_of_memory_) device_.remember(key, sgemm_ ? "library" : "own");
}

std::optional<Obstacle> GpuBackend::obstacle(const Stack& stack) {
  if (bytes_for(stack) > info_.largest_buffer)
    return Obstacle{Obstacle::kNoMemory, "a matrix is larger than the device's largest buffer"};
  return obstacle(*stack[0]->format);
}

std::optional<Obstacle> GpuBackend::obstacle(const Format& format) {
  const std::scoped_lock lock(mutex_);
  if (std::optional<Obstacle> found = row_fault()) return found;
  if (!formats_.contains(format.type())) formats_[format.type()] = test_format(format);
  return as_obstacle(formats_[format.type()].fault);
}

std::optional<Obstacle> GpuBackend::obstacle(const Attention& attention, CacheTypes types) {
  const std::scoped_lock lock(mutex_);
  if (std::optional<Obstacle> found = row_fault()) return found;
  if (attention.latent) {
    if (std::optional<Obstacle> found = obstacle(format_named("F32"))) return found;
    if (auto found = operation_fault("the matrices of heads", "", check_linear_heads)) return found;
  }
  const HeadShape shape(attention, types);
  if (!heads_.contains(shape)) {
    // A context may ask while the device is briefly full, which must not decide for all later ones.
    short_of_memory_ = false;
    const HeadKernels tested = test_heads(attention, types);
    if (short_of_memory_)
      return Obstacle{Obstacle::kNoMemory, "the device lacks the memory to test its attention"};
    heads_[shape] = tested;
  }
  return as_obstacle(heads_[shape].fault);
}

std::optional<Obstacle> GpuBackend::obstacle(const Experts& experts) {
  const std::scoped_lock lock(mutex_);
  if (std::optional<Obstacle> found = obstacle(format_named("F32"))) return found;
  const Router& router = experts.router;
  return operation_fault(
      router.is_plain() ? "experts" : "experts with other routing", router_options(router),
      [&](Backend& tester, Backend& reference) { check_experts(tester, reference, router); });
}

std::optional<Obstacle> GpuBackend::obstacle(const DeltaRule& net) {
  const std::scoped_lock lock(mutex_);
  const std::string shape = delta_options(net);
  if (!deltas_.contains(shape)) deltas_[shape] = test_delta(net);
  return as_obstacle(deltas_[shape].fault);
}

std::optional<Obstacle> GpuBackend::obstacle(const Convolution& /*convolution*/) {
  const std::scoped_lock lock(mutex_);
  return operation_fault("convolutions", "", check_convolution);
}

std::optional<Obstacle> GpuBackend::obstacle(const StateSpace& net) {
  const std::scoped_lock lock(mutex_);
  return operation_fault(text("Mamba-2 with states of ", net.state_size),
                         text(" ", net.groups, " ", net.inner() / net.groups),
                         [&](Backend& tester, Backend& reference) { check_scan(tester, reference, net); });
}

std::optional<Obstacle> GpuBackend::obstacle(const Norm& norm) {
  const std::scoped_lock lock(mutex_);
  return operation_fault("grouped norms", text(" ", norm.groups, " ", norm.weight.size()),
                         [&](Backend& tester, Backend& reference) { check_norm(tester, reference, norm); });
}

bool GpuBackend::makes_shortlists() {
  const std::scoped_lock lock(mutex_);
  return !operation_fault("the best logits", "",
                          [](Backend& tester, Backend& /*reference*/) { check_shortlist(tester); });
}

std::vector<std::string> GpuBackend::faults() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> out;
  for (const auto& [what, fault] : checks_) {
    if (!fault.empty()) out.push_back(fault);
  }
  return out;
}

std::vector<Check> GpuBackend::check_all() {
  const std::scoped_lock lock(mutex_);
  for (const TileFormat& tiles : tile_formats()) obstacle(*find_format(static_cast<uint32_t>(tiles.type)));
  makes_shortlists();
  Experts experts;
  obstacle(experts);
  experts.router = {.sigmoid = true, .bias = {0}, .groups = 8, .used_groups = 4};
  obstacle(experts);
  DeltaRule net;
  net.head_size = 128, net.taps = 4;
  obstacle(net);
  obstacle(Convolution());
  StateSpace space;
  space.heads = space.groups = 8, space.head_size = 64, space.state_size = 128;
  obstacle(space);
  Attention latent;
  latent.heads = 16, latent.kv_heads = 1, latent.key_size = 64, latent.value_size = 512, latent.latent = true;
  obstacle(latent, {CacheType::kF16, CacheType::kF16});
  Attention sparse;
  sparse.heads = 4, sparse.kv_heads = 1, sparse.key_size = sparse.value_size = 128, sparse.sparse = true;
  obstacle(sparse, {CacheType::kF16, CacheType::kF16});
  for (const int size : {32, 64, 80, 128, 256}) {
    Attention attention;
    attention.heads = 4, attention.kv_heads = 1, attention.key_size = attention.value_size = size;
    for (const CacheType type : {CacheType::kF16, CacheType::kQ8_0, CacheType::kQ4_0})
      obstacle(attention, {type, type});
  }
  return checks_;
}

}  // namespace llamacore
