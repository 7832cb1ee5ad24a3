#include "capture_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>

#include "absl/strings/str_format.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/xxhash.h"

namespace gangway::internal {
namespace {

namespace fs = std::filesystem;

constexpr char kManifest[] = "capture.json";
constexpr std::string_view kUnfinished = ".unfinished";

std::string FileNameFor(std::string_view bytes) {
  return absl::StrFormat("%016x.safetensors", llvm::xxHash64(llvm::StringRef(bytes)));
}

bool IsTensorFile(std::string_view name) {
  return name.find_first_not_of("0123456789abcdef") == 16 && name.substr(16) == ".safetensors";
}

// The length of the header, and the header. A dtype that safetensors lacks is saved as bytes.
std::string SafetensorsHeader(DType dtype, Dims shape) {
  using enum DType;
  constexpr std::pair<DType, std::string_view> kNames[] = {
      {kBool, "BOOL"},         {kUInt8, "U8"},      {kInt8, "I8"},
      {kUInt16, "U16"},        {kInt16, "I16"},     {kUInt32, "U32"},
      {kInt32, "I32"},         {kUInt64, "U64"},    {kInt64, "I64"},
      {kFloat16, "F16"},       {kFloat32, "F32"},   {kFloat64, "F64"},
      {kBFloat16, "BF16"},     {kComplex64, "C64"}, {kFloat8E4M3Fn, "F8_E4M3"},
      {kFloat8E5M2, "F8_E5M2"}};
  const auto* named = std::ranges::find(kNames, dtype, &std::pair<DType, std::string_view>::first);
  const bool known = named != std::end(kNames);
  const size_t size = DenseSizeBytes(dtype, shape);
  std::string header =
      Cat(R"({"tensor":{"dtype":")", known ? named->second : "U8", R"(","shape":)",
          known ? ToString(shape) : Cat("[", size, "]"), R"(,"data_offsets":[0,)", size, "]}}");
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

absl::Status CannotWriteFile(const fs::path& path, int error) {
  return FailedPrecondition("cannot write ", path.string(), ": ", std::strerror(error));
}

// `before_showing` is given the finished file's descriptor.
absl::Status ReplaceFile(const fs::path& path, std::string_view bytes, int (*before_showing)(int)) {
  const fs::path unfinished = Cat(path.string(), kUnfinished);
  std::FILE* file = std::fopen(unfinished.c_str(), "wbe");
  if (file == nullptr) return CannotWriteFile(path, errno);
  bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() &&
                 std::fflush(file) == 0 &&
                 (before_showing == nullptr || before_showing(fileno(file)) == 0);
  written = std::fclose(file) == 0 && written && std::rename(unfinished.c_str(), path.c_str()) == 0;
  if (written) return absl::OkStatus();
  const int error = errno;
  std::remove(unfinished.c_str());
  return CannotWriteFile(path, error);
}

absl::StatusOr<std::unique_ptr<llvm::MemoryBuffer>> ReadWhole(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error))
    return absl::NotFoundError(Cat(path.filename().string(), " is missing"));
  auto file = llvm::MemoryBuffer::getFile(path.string(), /*IsText=*/false,
                                          /*RequiresNullTerminator=*/false, /*IsVolatile=*/true);
  if (file) return std::move(*file);
  return FailedPrecondition("cannot read ", path.filename().string(), ": ",
                            file.getError().message());
}

}  // namespace

[[gnu::cold]] absl::StatusOr<std::unique_ptr<CaptureFolder>> CaptureFolder::OpenToRead(
    const std::string& path) {
  std::unique_ptr<CaptureFolder> folder(new CaptureFolder(path));
  GW_RETURN_IF_ERROR(folder->Read());
  return folder;
}

[[gnu::cold]] absl::StatusOr<std::unique_ptr<CaptureFolder>> CaptureFolder::OpenToAdd(
    const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos)
    return InvalidArgument("the folder's name is empty, or has a NUL byte in it");
  std::error_code error;
  std::unique_ptr<CaptureFolder> folder(new CaptureFolder(fs::absolute(path, error)));
  fs::create_directories(path, error);
  folder->lock_ = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder->lock_ < 0) return CannotWriteFile(path, error ? error.value() : errno);
  if (flock(folder->lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    return FailedPrecondition("another runtime is capturing to ", path,
                              ". Give each a folder of its own.");
  fs::remove(folder->path_ / Cat(kManifest, kUnfinished), error);
  if (!fs::is_empty(path, error)) GW_RETURN_IF_ERROR(folder->Read());
  // That also shows at once whether it can be written.
  GW_RETURN_IF_ERROR(folder->Commit());
  return folder;
}

CaptureFolder::~CaptureFolder() {
  if (lock_ < 0) return;
  flock(lock_, LOCK_UN);  // closing would not do it while a forked child has the folder
  close(lock_);
}

[[gnu::cold]] absl::Status CaptureFolder::Read() {
  std::error_code error;
  if (!fs::is_directory(path_, error))
    return absl::NotFoundError(Cat(path_.string(), " is not a folder"));
  const auto manifest = ReadWhole(path_ / kManifest);
  if (!manifest.ok()) return Annotate(manifest.status(), path_.string(), " is not a capture");
  absl::StatusOr<std::vector<CapturedCall>> read = CallsFromJson((*manifest)->getBuffer());
  if (!read.ok()) {
    return {read.status().code(), Cat((path_ / kManifest).string(), " ", read.status().message())};
  }
  calls = *std::move(read);
  absl::Status whole;
  for (const CapturedCall& call : calls) {
    call.ForEachFile([&](const SavedTensor& tensor) {
      if (whole.ok() && files_.insert(tensor.file).second) whole = Load(tensor).status();
    });
  }
  return whole;
}

[[gnu::cold]] absl::StatusOr<DenseHostTensor> CaptureFolder::Load(const SavedTensor& tensor) const {
  const auto damaged = [&](const auto&... cause) {
    return absl::DataLossError(Cat("the capture ", path_.string(), " is damaged: ", cause...,
                                   ". Copy it again, or capture to a new folder."));
  };
  if (!IsTensorFile(tensor.file))
    return damaged(kManifest, " names a file that is not one of its own");
  const auto file = ReadWhole(path_ / tensor.file);
  if (!file.ok()) return damaged(file.status().message());
  const std::string_view bytes = (*file)->getBuffer();
  const std::string header = SafetensorsHeader(tensor.dtype, tensor.shape);
  const size_t size = DenseSizeBytes(tensor.dtype, tensor.shape);
  if (bytes.size() < header.size() + size) return damaged(tensor.file, " is cut short");
  if (FileNameFor(bytes) != tensor.file) return damaged(tensor.file, " has been changed");
  if (!bytes.starts_with(header)) return damaged(tensor.file, " is not what ", kManifest, " says");
  return DenseHostTensor::FromBytes(tensor.dtype, tensor.shape, bytes.data() + header.size(), size);
}

[[gnu::cold]] absl::StatusOr<SavedTensor> CaptureFolder::Save(const DenseHostTensor& tensor) {
  std::string bytes = SafetensorsHeader(tensor.dtype(), tensor.shape());
  const size_t start = bytes.size();
  bytes.resize(start + tensor.size_bytes());
  tensor.CopyTo(bytes.data() + start);
  SavedTensor saved = {
      FileNameFor(bytes), tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()}};
  const std::lock_guard lock(mutex_);
  if (!files_.contains(saved.file))
    GW_RETURN_IF_ERROR(ReplaceFile(path_ / saved.file, bytes, nullptr));
  files_.insert(saved.file);
  return saved;
}

[[gnu::cold]] absl::Status CaptureFolder::Commit() {
  // The tensors must be on the disk before anything names them.
  GW_RETURN_IF_ERROR(
      ReplaceFile(path_ / kManifest, ToJson(calls), files_.empty() ? fsync : syncfs));
  Sweep();
  return absl::OkStatus();
}

void CaptureFolder::Sweep() const {
  std::set<std::string> needed;
  for (const CapturedCall& call : calls)
    call.ForEachFile([&](const SavedTensor& tensor) { needed.insert(tensor.file); });
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_, error)) {
    const fs::path name = entry.path().filename();
    const bool unfinished = name.extension() == kUnfinished && IsTensorFile(name.stem().string());
    if (unfinished || (IsTensorFile(name.string()) && !needed.contains(name.string())))
      fs::remove(entry.path(), error);
  }
}

}  // namespace gangway::internal
