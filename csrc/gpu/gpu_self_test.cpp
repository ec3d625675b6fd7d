// No kernel is used before it has compiled and agreed with the CPU. One that fails falls back to the next
// variant.
#include <algorithm>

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

namespace {

std::optional<Obstacle> as_obstacle(const std::string& fault) {
  return fault.empty() ? std::nullopt : std::optional(Obstacle{Obstacle::kFaultyKernel, fault});
}

}  // namespace

// The first variant for which test(tester, variant, kernel) passes. `verdicts` keeps each from a second test.
template <class Variant, class Test>
GpuBackend::Selected<Variant> GpuBackend::first_passing(const std::string& what,
                                                        const std::vector<Variant>& variants,
                                                        std::map<std::string, Kernel*>& verdicts,
                                                        const Test& test) {
  for (const Variant& variant : variants) {
    const auto [verdict, untested] = verdicts.try_emplace(variant.name);
    Kernel*& passed = verdict->second;
    if (untested) {
      self_test(text(what, " (", variant.name, ")"), [&](GpuBackend& tester) {
        Kernel& kernel = device_.kernel(variant.program);
        test(tester, variant, kernel);
        passed = &kernel;
      });
    }
    if (passed != nullptr) return {variant, passed};
  }
  return {};
}

std::string GpuBackend::row_fault() {
  if (!row_fault_) {
    row_fault_ =
        self_test("norms and activations", [&](GpuBackend& tester) { check_rows(tester, *reference_); });
    if (row_fault_->empty()) choose_sgemm();
  }
  return row_fault_.value_or("");
}

GpuBackend::FormatKernels GpuBackend::test_format(const Format& format) {
  FormatKernels out;
  const TileFormat& tiles = tile_format(format);
  out.fault = self_test(text("rows of ", format.name),
                        [&](GpuBackend& tester) { check_gather(tester, *reference_, format); });
  std::map<std::string, Kernel*> verdicts;
  const auto test = [&](GpuBackend& tester, const MatmulVariant& variant, Kernel& kernel) {
    tester.formats_[format.type()].matmuls.fill({variant, &kernel});
    if (!kernel.tested) check_matmuls(tester, *reference_, format, variant.tokens + 1);
    kernel.tested = true;
  };
  for (size_t i = 0; i < kTokenBuckets && out.fault.empty(); ++i) {
    std::vector<MatmulVariant> variants = matmul_variants(i, tiles, info_);
    for (MatmulVariant& variant : variants) variant.program.defines += tiles.defines();
    out.matmuls[i] = first_passing(text(format.name, " matmuls"), variants, verdicts, test);
    if (out.matmuls[i].kernel == nullptr) out.fault = faults().back();
  }
  return out;
}

GpuBackend::HeadKernels GpuBackend::test_heads(const Attention& attention, CacheTypes types) {
  HeadKernels out;
  const HeadShape shape(attention, types);
  std::map<std::string, Kernel*> verdicts;
  const auto test = [&](GpuBackend& tester, const AttentionVariant& variant, Kernel& kernel) {
    out.store = &device_.kernel({"store", info_.byte_dots ? 64 : 128, shape.defines(info_), info_.byte_dots});
    out.merge = &device_.kernel({"merge", 128, {}, info_.byte_dots});
    if (variant.reads_f16) out.queries = &device_.kernel({"mma_queries", LANES, shape.defines(info_), true});
    (tester.heads_[shape] = out).attention.fill({variant, &kernel});
    check_attention(tester, *reference_, attention, types, variant.queries / shape.group + 1);
  };
  const std::string what =
      text("attention with heads of ", attention.key_size, " and keys of ", shape.key_bits, " bits");
  for (const int many : {0, 1}) {
    out.attention[many] = first_passing(what, attention_variants(many != 0, shape, info_), verdicts, test);
    if (out.attention[many].kernel == nullptr) out.fault = faults().back();
  }
  return out;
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
  if (!row_fault().empty()) return as_obstacle(row_fault());
  if (!formats_.contains(format.type())) formats_[format.type()] = test_format(format);
  return as_obstacle(formats_[format.type()].fault);
}

std::optional<Obstacle> GpuBackend::obstacle(const Attention& attention, CacheTypes types) {
  if (attention.reach != 0 || attention.temperature != 0 || attention.latent)
    return as_obstacle("the GPU has no kernel for this kind of attention");
  const std::scoped_lock lock(mutex_);
  if (!row_fault().empty()) return as_obstacle(row_fault());
  const HeadShape shape(attention, types);
  if (!heads_.contains(shape)) heads_[shape] = test_heads(attention, types);
  return as_obstacle(heads_[shape].fault);
}

std::optional<Obstacle> GpuBackend::obstacle(const Experts& experts) {
  if (!experts.router.is_plain() || (!experts.each.empty() && !experts.each[0].up))
    return as_obstacle("the GPU has no kernel for this kind of experts");
  const std::scoped_lock lock(mutex_);
  if (std::optional<Obstacle> found = obstacle(format_named("F32"))) return found;
  if (!expert_fault_)
    expert_fault_ = self_test("experts", [&](GpuBackend& tester) { check_experts(tester, *reference_); });
  return as_obstacle(expert_fault_.value_or(""));
}

std::optional<Obstacle> GpuBackend::obstacle(const DeltaRule& net) {
  if (net.grouped) return as_obstacle("the GPU has no kernel for this kind of delta net");
  const std::scoped_lock lock(mutex_);
  const std::pair shape(net.head_size, net.taps);
  const auto test = [&](bool whole_heads) {
    DeltaKernels kernels;
    const std::string what = text("delta nets with heads of ", net.head_size, whole_heads ? "" : " (strips)");
    const std::string fault = self_test(what, [&](GpuBackend& tester) {
      tester.deltas_[shape] = kernels = compile_delta(net, whole_heads);
      check_delta_rule(tester, *reference_, net.head_size, net.taps);
    });
    kernels.fault = fault;
    return kernels;
  };
  if (!deltas_.contains(shape)) {
    const DeltaKernels best = test(true);
    deltas_[shape] = best.fault.empty() ? best : test(false);
  }
  return as_obstacle(deltas_[shape].fault);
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
  obstacle(Experts());
  DeltaRule net;
  net.head_size = 128, net.taps = 4;
  obstacle(net);
  for (const int size : {32, 64, 80, 128, 256}) {
    Attention attention;
    attention.heads = 4, attention.kv_heads = 1, attention.key_size = attention.value_size = size;
    for (const CacheType type : {CacheType::kF16, CacheType::kQ8_0, CacheType::kQ4_0})
      obstacle(attention, {type, type});
  }
  return checks_;
}

}  // namespace llamacore
