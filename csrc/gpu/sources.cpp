// The kernels' source, which the build embeds.
#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "gpu/device.h"

namespace llamacore {
namespace {

struct SourceFile {
  std::string_view name, text;
};

constexpr auto kFiles = std::to_array<SourceFile>({
#include "kernel_sources.inc"
});

// Each file is included once.
void append(std::string& out, std::string_view name, std::vector<std::string_view>& seen) {
  if (std::ranges::count(seen, name) != 0) return;
  seen.push_back(name);
  const auto file = std::ranges::find(kFiles, name, &SourceFile::name);
  if (file == kFiles.end()) fail<std::logic_error>("there is no kernel source ", name);
  constexpr std::string_view kInclude = "#include \"";
  std::string_view rest = file->text;
  for (size_t at = 0; (at = rest.find(kInclude)) != std::string_view::npos;) {
    out += rest.substr(0, at);
    rest.remove_prefix(at + kInclude.size());
    append(out, rest.substr(0, rest.find('"')), seen);
    rest.remove_prefix(rest.find('"') + 1);
  }
  out += rest;
}

}  // namespace

std::string source_of(const Program& program, std::string_view macros) {
  std::string out = text("#define THREADS ", program.threads, "\n#define LEAST_GROUPS ", program.least_groups,
                         "\n", program.defines);
  const std::string name = program.name + ".cl";
  std::vector<std::string_view> seen;
  append(out, macros, seen);
  append(out, name, seen);
  return out;
}

}  // namespace llamacore
