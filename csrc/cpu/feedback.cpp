#include "cpu/feedback.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/bits.h"
#include "base/error.h"
#include "quant/encode.h"

namespace llamacore {
namespace {

constexpr int kSide = 192;  // of the squares in which a triangle is worked through

Matrix as_matrix(Rows rows) {
  return {{},     &format_named("F32"), rows.count, rows.width, reinterpret_cast<const uint8_t*>(rows.data),
          nullptr};
}

// Adds a bᵀ, on and below the diagonal, to `sums`, whose rows are `stride` apart.
void add_lower_product(CpuBackend& cpu, float* sums, int stride, Rows a, Matrix b) {
  const Memory packed = cpu.pack(std::array{&b}, [](size_t /*bytes*/) {});
  // Higher strips are multiplied faster, but reach further above the diagonal.
  for (int first = 0, end = 0, columns = b.rows; first < a.count; first = end) {
    end = std::min(first + std::clamp(first / 8 / 48 * 48, 96, 384), a.count);
    b.rows = std::min(end, columns);
    const Rows strip{sums + static_cast<size_t>(first) * stride, end - first, stride};
    cpu.linear({{strip, {&b, {}}, true}}, a.part(first, end));
  }
}

// Factors the square of `count` rows on the diagonal at `first`, and returns the factor's inverse. No pivot
// can be less than its damping, except by rounding.
std::vector<float> factor_square(Rows h, int first, int count, const float* damping) {
  const size_t side = count;
  std::vector<double> l(side * side), inverse(side * side);
  for (size_t i = 0; i < side; ++i) {
    float* row = h[first + static_cast<int>(i)] + first;
    double *own = &l[i * side], *inverted = &inverse[i * side];
    inverted[i] = 1;
    for (size_t j = 0; j <= i; ++j) {
      const double rest = row[j] - std::inner_product(own, own + j, &l[j * side], 0.0);
      own[j] = j < i ? rest / l[j * side + j] : std::sqrt(std::max<double>(rest, damping[i]));
      row[j] = static_cast<float>(own[j]);
      for (size_t k = 0; k <= j; ++k)
        inverted[k] = j < i ? inverted[k] - own[j] * inverse[j * side + k] : inverted[k] / own[i];
    }
  }
  return {inverse.begin(), inverse.end()};
}

// Replaces the lower triangle of H with the L for which H = L Lᵀ, and each row a below it with a L⁻ᵀ.
void cholesky(CpuBackend& cpu, Rows h, std::span<const float> damping, const std::function<void()>& poll) {
  std::vector<float> first_copy(static_cast<size_t>(h.count) * kSide), second_copy(first_copy.size());
  for (int first = 0; first < h.width; first += kSide) {
    poll();
    const int count = std::min(kSide, h.width - first), end = first + count;
    std::vector<float> inverse = factor_square(h, first, count, &damping[first]);
    if (end == h.count) break;
    const Rows below{first_copy.data(), h.count - end, count}, solved{second_copy.data(), below.count, count};
    for (int i = 0; i < below.count; ++i) std::copy_n(h[end + i] + first, count, below[i]);
    const Matrix matrix = as_matrix({inverse.data(), count, count});
    cpu.linear({{solved, {&matrix, {}}}}, below);
    for (int i = 0; i < below.count; ++i) {
      std::copy_n(solved[i], count, h[end + i] + first);
      std::transform(solved[i], solved[i] + count, below[i], std::negate());
    }
    if (end < h.width)
      add_lower_product(cpu, h[end] + end, h.width, below, as_matrix(solved.part(0, h.width - end)));
  }
}

// Sorts the runs of the first size by their sums, falling, then the runs of the next size in each, and so on.
std::vector<int> nested_order(std::span<const float> values, std::initializer_list<int> sizes) {
  std::vector<int> starts{0};
  for (int outer = static_cast<int>(values.size()); const int size : sizes) {
    std::vector<std::pair<double, int>> runs;
    for (const int start : starts) {
      for (int at = start; at < start + outer; at += size)
        runs.emplace_back(-std::accumulate(&values[at], &values[at] + size, 0.0), at);
      std::sort(runs.end() - outer / size, runs.end());
    }
    starts.clear();
    for (const auto& run : runs) starts.push_back(run.second);
    outer = size;
  }
  return starts;
}

// Moves a block's codes and scales from the order of rounding to that of its columns.
QuantBlock in_column_order(const QuantBlock& block, const Grid& grid, const int* order) {
  QuantBlock out;
  out.d = block.d, out.min = block.min;
  for (int s = 0; s < grid.values / grid.sub; ++s, order += grid.sub) {
    const int place = order[0] % grid.values / grid.sub;
    out.scales[place] = block.scales[s], out.sub_mins[place] = block.sub_mins[s];
    for (int i = 0; i < grid.sub; ++i)
      out.codes[order[i] & (grid.values - 1)] = block.codes[s * grid.sub + i];
  }
  return out;
}

}  // namespace

void add_covariance(CpuBackend& cpu, Rows sums, Rows x) {
  if (x.count == 0) return;
  const Rows columns = cpu.rows(Scratch::kX, x.width, x.count);
  const Memory memory = allocate(sizeof(uint16_t) * x.size());
  auto* halves = reinterpret_cast<uint16_t*>(memory.get());
  cpu.pool().run(ceil_div(x.width, kPanelRows), [&](int panel, int /*thread*/) {
    const int first = panel * kPanelRows, end = std::min(first + kPanelRows, x.width);
    for (int start = 0; start < x.count; start += 8) {
      for (int i = first; i < end; ++i) {
        for (int t = start; t < std::min(start + 8, x.count); ++t) columns[i][t] = x[t][i];
      }
    }
    for (size_t i = static_cast<size_t>(first) * x.count; i < static_cast<size_t>(end) * x.count; ++i) {
      halves[i] = to_bf16(columns.data[i]);
      columns.data[i] = std::bit_cast<float>(uint32_t{halves[i]} << 16);
    }
  });
  add_lower_product(cpu, sums.data, sums.width, columns,
                    {{}, &format_named("BF16"), sums.width, x.count, memory.get(), nullptr});
}

Feedback::Feedback(CpuBackend& cpu, Rows sums, std::span<const float> damping,
                   const std::function<void()>& poll)
    : run_(sums.width % kMaxBlockValues == 0 ? kMaxBlockValues : 32), variances_(sums.width) {
  const int last = sums.width - 1;
  std::vector<float> diagonal(sums.width), floors(sums.width);
  for (int i = 0; i <= last; ++i) {
    diagonal[i] = sums[i][i] + damping[i];
    if (!std::isfinite(diagonal[i]) || damping[i] <= 0)
      fail<std::invalid_argument>("the covariance must be finite, and its damping positive");
  }
  order_ = nested_order(diagonal, {run_, 32, 16, 1});

  // U is the Cholesky factor of H with its rows and columns reversed.
  const Memory memory = allocate(sizeof(float) * sums.size());
  const Rows h{reinterpret_cast<float*>(memory.get()), sums.count, sums.width};
  cpu.pool().run(h.count, [&](int i, int /*thread*/) {
    const int a = i <= last ? order_[last - i] : i;
    for (int j = 0; j < std::min(i, h.width); ++j)
      h[i][j] = sums[std::max(a, order_[last - j])][std::min(a, order_[last - j])];
    if (i <= last) h[i][i] = diagonal[a], floors[i] = damping[a];
  });
  cholesky(cpu, h, floors, poll);
  for (int j = 0; j <= last; ++j) diagonal[j] = h[j][j];
  aims_.reserve(static_cast<size_t>(h.count - h.width) * h.width);
  for (int i = h.width; i < h.count; ++i) {
    for (int j = last; j >= 0; --j) aims_.push_back(h[i][j] / diagonal[j]);
  }

  const MatmulKernel& matmul = *cpu.kernels().matmul(Type::kF32, /*rounded=*/false);
  runs_.resize(h.width / run_);
  cpu.pool().run(static_cast<int>(runs_.size()), [&](int index, int /*thread*/) {
    const int first = index * run_;
    Run& run = runs_[index];
    if (first > 0) run.earlier = allocate(run_ * matmul.input_bytes(first));
    run.inner.resize(static_cast<size_t>(run_) * run_);
    std::vector<float> factors(first + run_);
    for (int j = first; j < first + run_; ++j) {
      const float pivot = h[last - j][last - j];
      variances_[j] = pivot * pivot;
      for (int i = 0; i < j; ++i) factors[i] = h[last - i][last - j] / pivot;
      if (first > 0) matmul.prepare(run.earlier.get(), j - first, run_, factors.data(), first);
      std::copy_n(&factors[first], j - first, &run.inner[static_cast<size_t>(j - first) * run_]);
    }
  });
}

// A thread takes a few panels through all the columns. Their errors lie as a float matrix's panels do, so a
// matmul gives their pull on the next run.
double Feedback::quantize(CpuBackend& cpu, uint8_t* out, const Format& format, Rows in,
                          const std::function<void()>& poll) const {
  const Encoder* encoder = find_encoder(format.type());
  if (encoder == nullptr || in.width != width() || run_ % format.block_values != 0 ||
      (!aims_.empty() && aims_.size() != in.size()))
    fail<std::invalid_argument>("these rows cannot be rounded to ", format.name, " with this covariance");
  const MatmulKernel& matmul = *cpu.kernels().matmul(Type::kF32, /*rounded=*/false);
  const size_t row_bytes = format.bytes(in.width), panel_size = static_cast<size_t>(in.width) * kPanelRows;
  const size_t run_size = static_cast<size_t>(run_) * kPanelRows;
  constexpr int kRows = kStreams * kPanelRows;
  std::vector<float> costs(round_up(in.count, kRows));
  std::vector<Buffer> buffers(cpu.pool().threads());

  const auto round_rows = [&](int task, int thread) {
    const Rows rows = in.part(task * kRows, std::min((task + 1) * kRows, in.count));
    check_range(format, rows.data, rows.size());
    uint8_t* to = out + static_cast<size_t>(task) * kRows * row_bytes;
    std::fill_n(to, rows.count * row_bytes, 0);
    auto* pulls =
        buffers[thread].get<float>(kMostPanels * run_size + kStreams * panel_size + kFeedbackFloats);
    float *values = pulls + kMostPanels * run_size, *scratch = values + kStreams * panel_size;
    Panels panels{ceil_div(rows.count, kPanelRows), 0, {}, {}};
    for (int p = 0; p < panels.count; ++p)
      panels.start[p] = reinterpret_cast<uint8_t*>(values + p * panel_size);
    for (int r = 0; r < panels.count * kPanelRows; ++r) {
      float* lane = values + r / kPanelRows * panel_size + r % kPanelRows;
      for (size_t i = 0; i < order_.size(); ++i)
        lane[i * kPanelRows] = r < rows.count && aims_.empty() ? rows[r][order_[i]] : 0;
    }

    std::array<QuantBlock, kPanelRows> blocks{};
    std::fill_n(pulls, kStreams * run_size, 0.0F);
    for (int first = 0; const Run& run : runs_) {
      if (first > 0) matmul.multiply(pulls, panels, run.earlier.get(), run_, first);
      for (int r = 0; r < rows.count && !aims_.empty(); ++r) {
        const float* aim = &aims_[static_cast<size_t>(task * kRows + r) * in.width + first];
        float* lane = pulls + r / kPanelRows * run_size + r % kPanelRows;
        for (size_t i = 0; i < static_cast<size_t>(run_); ++i) lane[i * kPanelRows] += aim[i];
      }
      for (int p = 0; p < panels.count; ++p) {
        const FeedbackRun part{run_,
                               values + p * panel_size + static_cast<size_t>(first) * kPanelRows,
                               pulls + p * run_size,
                               run.inner.data(),
                               &variances_[first],
                               &costs[task * kRows + p * kPanelRows],
                               scratch};
        for (int start = 0; start < run_; start += format.block_values) {
          cpu.kernels().fit_with_feedback(blocks.data(), encoder->grid, part, start);
          const int* order = &order_[first + start];
          for (int r = p * kPanelRows; r < std::min((p + 1) * kPanelRows, rows.count); ++r) {
            encoder->encode(to + r * row_bytes + format.bytes(order[0]),
                            in_column_order(blocks[r % kPanelRows], encoder->grid, order));
          }
        }
      }
      first += run_;
    }
  };
  for (int done = 0, tasks = ceil_div(in.count, kRows), step = 8 * cpu.pool().threads(); done < tasks;
       done += step) {
    poll();
    cpu.pool().run(std::min(step, tasks - done),
                   [&](int task, int thread) { round_rows(done + task, thread); });
  }
  return std::accumulate(costs.begin(), costs.end(), 0.0);
}

}  // namespace llamacore
