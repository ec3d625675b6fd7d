#include "gguf/part.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/bits.h"
#include "base/error.h"

namespace llamacore {
namespace {

// Parsed metadata is larger than its bytes, so these bound what a damaged header can make us allocate.
constexpr uint64_t kMaxEntries = 1 << 16;
constexpr uint64_t kMaxTensors = 1 << 18;
constexpr uint64_t kMaxItems = 1 << 23;
constexpr uint64_t kMaxNameBytes = 1 << 16;
constexpr uint64_t kMaxValues = uint64_t{1} << 48;

constexpr uint32_t kArray = 9;
constexpr size_t kChunkBytes = 1 << 18;

// Names what the file is, when it does not start as GGUF does.
[[noreturn]] void reject(const File& file, std::string_view head) {
  const size_t visible = head.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  const std::string_view trimmed = head.substr(std::min(visible, head.size()));
  const char* what = "is not a GGUF file: it does not start with the bytes 'GGUF'";
  if (trimmed.starts_with("version https://git-lfs")) {
    what = "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself";
  } else if (head.starts_with("lmgg") || head.starts_with("fmgg") || head.starts_with("tjgg") ||
             head.starts_with("algg")) {
    what = "is in the old GGML format. Get a GGUF file of this model, or give its original checkpoint";
  } else if (head.size() > 9 && head.substr(5).starts_with(std::string_view("\0\0\0{", 4))) {
    what = "is a safetensors file. Give the folder that holds it and its config.json";
  } else if (head.starts_with("PK\x03\x04")) {
    what = "is a zip archive or a PyTorch checkpoint. Give a GGUF file or a safetensors checkpoint";
  } else if (trimmed.starts_with('<')) {
    what = "is an HTML page, not the model. Download the file itself, from the page's download link";
  }
  fail<ModelFileError>(file.path(), " ", what);
}

class Parser {
 public:
  explicit Parser(std::shared_ptr<const File> file) : file_(*file) { part_.file = std::move(file); }

  Part parse() && {
    read_version();
    const uint64_t tensors = count("tensors", kMaxTensors);
    const uint64_t entries = count("metadata keys", kMaxEntries);
    for (uint64_t i = 0; i < entries; ++i) part_.entries.push_back(entry());
    for (uint64_t i = 0; i < tensors; ++i) part_.tensors.push_back(tensor());
    place_tensors();
    return std::move(part_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void damaged(const Parts&... cause) const {
    fail<ModelFileError>(file_.path(), " is damaged: ", cause..., ". Download or convert it again");
  }

  [[noreturn]] void cut_short(const std::string& expected) const {
    fail<ModelFileError>(file_.path(), " is cut short: expected ", expected, " bytes, found ", file_.size(),
                         ". Download or convert it again");
  }

  const uint8_t* take(uint64_t bytes) {
    if (bytes > file_.size() - at_) cut_short(text("at least ", at_ + bytes));
    if (part_.header.empty() || at_ + bytes > chunk_start_ + part_.header.back().size()) {
      auto& chunk =
          part_.header.emplace_back(std::max<size_t>(bytes, std::min(kChunkBytes, file_.size() - at_)));
      file_.read(chunk.data(), chunk_start_ = at_, chunk.size());
    }
    return part_.header.back().data() + (std::exchange(at_, at_ + bytes) - chunk_start_);
  }

  template <class T>
  T read() {
    return read_as<T>(take(sizeof(T)));
  }

  // Version 1 has 32-bit counts, lengths and dimensions.
  uint64_t count(std::string_view what, uint64_t limit) {
    const uint64_t value = part_.version == 1 ? read<uint32_t>() : read<uint64_t>();
    if (value > limit) damaged("it claims ", value, " ", what, ", and the limit is ", limit);
    return value;
  }

  std::string_view string(uint64_t limit) {
    const uint64_t bytes = count("bytes in a string", limit);
    return {reinterpret_cast<const char*>(take(bytes)), bytes};
  }

  void read_version() {
    constexpr size_t kSmallestHeader = 16;
    const std::string_view head(reinterpret_cast<const char*>(take(0)), std::min<size_t>(file_.size(), 256));
    if (!std::string_view("GGUF").starts_with(head.substr(0, 4))) reject(file_, head);
    if (file_.size() < kSmallestHeader) cut_short(text("at least ", kSmallestHeader));
    take(4);
    part_.version = read<uint32_t>();
    if (part_.version != 0 && part_.version % 65536 == 0) {
      fail<UnsupportedModelError>(file_.path(), " is big-endian. Convert it with `gguf-convert-endian`");
    }
    if (part_.version < 1 || part_.version > 3) {
      fail<UnsupportedModelError>(file_.path(), " has GGUF version ", part_.version,
                                  ", and llamacore reads versions 1 to 3");
    }
  }

  Scalar scalar(uint32_t type, std::string_view key) {
    switch (type) {
      case 0:
        return uint64_t{read<uint8_t>()};
      case 1:
        return int64_t{read<int8_t>()};
      case 2:
        return uint64_t{read<uint16_t>()};
      case 3:
        return int64_t{read<int16_t>()};
      case 4:
        return uint64_t{read<uint32_t>()};
      case 5:
        return int64_t{read<int32_t>()};
      case 6:
        return double{read<float>()};
      case 7:
        return read<uint8_t>() != 0;
      case 8:
        return string(1 << 30);
      case 10:
        return read<uint64_t>();
      case 11:
        return read<int64_t>();
      case 12:
        return read<double>();
      case kArray:
        fail<UnsupportedModelError>(file_.path(), " has nested arrays in the key '", key, "'");
      default:
        damaged("the key '", key, "' has the unknown value type ", type);
    }
  }

  Entry entry() {
    Entry entry;
    entry.key = string(kMaxNameBytes);
    if (entry.key.empty()) damaged("a metadata key is empty");
    entry.type = read<uint32_t>();
    uint64_t items = 1;
    entry.is_array = entry.type == kArray;
    if (entry.is_array) {
      entry.type = read<uint32_t>();
      items = count("array items", kMaxItems);
      items_ += items;
      if (items_ > kMaxItems) damaged("its arrays hold more than the limit of ", kMaxItems, " items");
    }
    entry.items.reserve(std::min<uint64_t>(items, file_.size()));
    for (uint64_t i = 0; i < items; ++i) entry.items.push_back(scalar(entry.type, entry.key));
    return entry;
  }

  Tensor tensor() {
    Tensor tensor;
    tensor.name = string(kMaxNameBytes);
    tensor.file = part_.file;
    const auto rank = read<uint32_t>();
    if (rank > 4) damaged("the tensor '", tensor.name, "' has ", rank, " dimensions");
    uint64_t values = 1;
    for (uint32_t i = 0; i < rank; ++i) {
      const uint64_t size = count("values in a dimension", kMaxValues / std::max<uint64_t>(values, 1));
      tensor.shape.insert(tensor.shape.begin(), size);
      values *= size;
    }
    const auto id = read<uint32_t>();
    tensor.format = find_format(id);
    if (tensor.format == nullptr) {
      fail<UnsupportedModelError>("the tensor '", tensor.name, "' in ", file_.path(), " has the type ", id,
                                  ", which is retired or unknown. Get this model in another quantization");
    }
    if ((rank == 0 ? 1 : tensor.shape.back()) % tensor.format->block_values != 0) {
      damaged("the rows of '", tensor.name, "' are not whole blocks of ", tensor.format->name);
    }
    tensor.bytes = tensor.format->bytes(values);
    tensor.offset = read<uint64_t>();
    if (tensor.offset > kMaxValues) damaged("the tensor '", tensor.name, "' starts at byte ", tensor.offset);
    return tensor;
  }

  size_t alignment() const {
    const auto found = std::ranges::find(part_.entries, "general.alignment", &Entry::key);
    if (found == part_.entries.end()) return 32;
    const uint64_t* value = found->is_array ? nullptr : std::get_if<uint64_t>(found->items.data());
    if (value == nullptr || *value == 0 || *value > UINT32_MAX) damaged("general.alignment is not valid");
    return *value;
  }

  void place_tensors() {
    const size_t step = alignment();
    const size_t start = round_up(at_, step);
    std::vector<const Tensor*> in_order;
    for (Tensor& tensor : part_.tensors) {
      if (tensor.offset % step != 0) damaged("the tensor '", tensor.name, "' is not aligned");
      tensor.offset += start;
      in_order.push_back(&tensor);
    }
    std::ranges::sort(in_order, {}, [](const Tensor* t) { return std::pair(t->offset, t->bytes); });
    size_t end = 0;
    for (const Tensor* tensor : in_order) {
      if (tensor->offset < end) damaged("the tensor '", tensor->name, "' overlaps the one before it");
      end = tensor->offset + tensor->bytes;
    }
    if (end > file_.size()) cut_short(text(end));
  }

  const File& file_;
  Part part_;
  size_t at_ = 0, chunk_start_ = 0;
  uint64_t items_ = 0;
};

}  // namespace

Part read_part(const std::string& path) { return Parser(std::make_shared<const File>(path)).parse(); }

}  // namespace llamacore
