#include "metal/objc.h"

#include <cstdlib>

#include "base/error.h"
#include "gpu/device.h"
#include "metal/api.h"

namespace llamacore::mtl {
namespace {

Runtime functions{};

bool open_libraries() {
  const char* chosen = std::getenv("LLAMACORE_METAL_LIBRARY");
  if (!kOnMacOs && chosen == nullptr)
    fail<DeviceError>("Metal exists only on macOS. Use device='opencl' or 'cpu'");
  enter_driver();
  const Library objc(chosen != nullptr ? chosen : "/usr/lib/libobjc.A.dylib");
  const Library metal(chosen != nullptr ? chosen : "/System/Library/Frameworks/Metal.framework/Metal");
  const auto find = [](auto& function, const Library& library, const char* name) {
    if (!library) fail<DeviceError>("Metal cannot be loaded (", library.error(), ")");
    if (!library.find(function, name)) fail<DeviceError>("Metal cannot be loaded (", name, " is missing)");
  };
  find(functions.send, objc, "objc_msgSend");
  find(functions.selector, objc, "sel_registerName");
  find(functions.find_class, objc, "objc_getClass");
  find(functions.push_pool, objc, "objc_autoreleasePoolPush");
  find(functions.pop_pool, objc, "objc_autoreleasePoolPop");
  find(functions.copy_all_devices, metal, "MTLCopyAllDevices");
  return true;
}

}  // namespace

const Runtime& runtime() {
  [[maybe_unused]] static const bool opened = open_libraries();
  enter_driver();
  return functions;
}

const Runtime& loaded_runtime() noexcept { return functions; }

Owned::~Owned() {
  if (object_ == nullptr || drivers_inherited()) return;
  void* pool = functions.push_pool();
  release(object_);
  functions.pop_pool(pool);
}

Owned Owned::retained(Id object) { return Owned(retain(object)); }

Id string_from(const std::string& utf8) {
  return string_with(functions.find_class("NSString"), utf8.c_str());
}

std::string text_of(Id string) {
  const char* chars = utf8_string(string);
  return chars != nullptr ? chars : "";
}

}  // namespace llamacore::mtl
