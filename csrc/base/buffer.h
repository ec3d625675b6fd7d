#pragma once

#include "base/platform.h"

namespace llamacore {

// A page-aligned scratch buffer that grows to the largest size asked for. Growing loses its contents.
class Buffer {
 public:
  template <class T>
  T* get(size_t count) {
    if (!memory_ || count * sizeof(T) > memory_.get_deleter().bytes) memory_ = allocate(count * sizeof(T));
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  Memory memory_;
};

}  // namespace llamacore
