#include "metal/queue.h"

#include "base/error.h"
#include "metal/api.h"

namespace llamacore::mtl {

// A compute encoder runs its launches one after another, and Metal orders encoders by the buffers they use.
Id Queue::compute() { return encoder(compute_encoder); }
Id Queue::blit() { return encoder(blit_encoder); }

Id Queue::encoder(const Method<Id()>& kind) {
  report();
  if (queue_ == nullptr) queue_ = Owned(new_queue(device_));
  if (commands_ == nullptr) commands_ = Owned::retained(command_buffer(queue_));
  if (encoder_ == nullptr || encoder_kind_ != &kind) {
    close_encoder();
    encoder_ = Owned::retained(kind(commands_)), encoder_kind_ = &kind;
  }
  if (encoder_ == nullptr) fail<DeviceError>("Metal gave no command buffer");
  submitters_.insert(std::this_thread::get_id());
  return encoder_;
}

void Queue::close_encoder() {
  end_encoding(encoder_);
  encoder_ = Owned();
}

void Queue::finish() {
  if (const Owned commands = std::move(commands_); commands != nullptr) {
    close_encoder();
    commit(commands);
    wait_until_completed(commands);
    ++number_;
    const std::set<std::thread::id> submitters = std::exchange(submitters_, {});
    if (status(commands) != kCompleted) {
      const Id error = command_error(commands);
      for (const std::thread::id submitter : submitters)
        failures_[submitter] = {text_of(description(error)), error_code(error) == kOutOfMemory};
      queue_ = Owned();  // the system may ignore a queue that has caused errors
    }
  }
  report();
}

void Queue::report() {
  const auto failure = failures_.extract(std::this_thread::get_id());
  if (!failure) return;
  const std::string message = "Metal could not finish its work: " + failure.mapped().message;
  if (failure.mapped().out_of_memory) fail<OutOfMemoryError>(message);
  fail<DeviceError>(message);
}

}  // namespace llamacore::mtl
