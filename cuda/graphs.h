// Launches go to the GPU as CUDA graphs, which are built once and replayed.
//
// Every decode step queues the same kernels, with nearly the same arguments. So the launches are collected,
// and a run of them finds the graph that had the same kernels before. Only the nodes that differ are updated.
// The runs start short and double, so that the GPU begins while the host is still collecting.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "cuda/api.h"

namespace llamacore::cuda {

struct Function {
  Handle handle;
  unsigned threads, shared_bytes;
  bool starts_early;  // it waits by itself for the kernel before it (programmatic dependent launch)
};

struct Launch {
  bool operator==(const Launch&) const = default;

  const Function* function;
  std::array<unsigned, 2> groups;
  size_t buffer_count;
  std::array<Address, 16> buffers;
  std::array<std::byte, 256> args;
};

// Not thread-safe, and needs the device's context.
class GraphQueue {
 public:
  // Returns whether it is time to `submit`.
  bool add(const Launch& launch);
  void submit(Handle stream);
  // Whether a launch that is not yet submitted has this buffer.
  bool needs(Address buffer) const;
  // The stream has been waited for, so the next launch starts a new step.
  void restart() { runs_ = 0; }

 private:
  struct Graph {
    Graph() = default;
    Graph(const Graph&) = delete;
    Graph& operator=(const Graph&) = delete;
    ~Graph();

    void build(std::span<Launch> all);
    void update(std::span<Launch> all);

    const Api& cu = api();  // which may throw, so the destructor must not ask for it
    Handle source = nullptr, executable = nullptr;
    std::vector<Handle> nodes;
    std::vector<Launch> launches;
  };

  std::vector<Launch> pending_;
  int runs_ = 0;  // of this step, so far
  std::map<std::pair<int, std::vector<const Function*>>, Graph> graphs_;
};

}  // namespace llamacore::cuda
