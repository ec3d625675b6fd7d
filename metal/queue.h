// Work gathers in one command buffer until somebody has to wait for it. One thread may call at a time.
//
// No command buffer starts before the last has ended. If that failed, the next would follow indexes that
// never arrived, and write over other sequences' pages.
#pragma once

#include <map>
#include <set>
#include <thread>

#include "metal/objc.h"

namespace llamacore::mtl {

class Queue {
 public:
  explicit Queue(Id device) : device_(device) {}

  // Encoders in the open command buffer. Each is good until the next call.
  Id compute();
  Id blit();

  // Command buffers are numbered from 1.
  uint64_t open_number() const { return number_; }

  // Runs the open command buffer to its end. If one fails, each thread that had work in it gets an error
  // from its next call of any of these.
  void finish();

 private:
  struct Failure {
    std::string message;
    bool out_of_memory;
  };

  Id encoder(const Method<Id()>& kind);
  void close_encoder();
  void report();

  Id device_;
  Owned queue_, commands_, encoder_;
  const Method<Id()>* encoder_kind_ = nullptr;
  uint64_t number_ = 1;
  std::set<std::thread::id> submitters_;
  std::map<std::thread::id, Failure> failures_;
};

}  // namespace llamacore::mtl
