//===- Toolchain.cpp - From kernel text to machine code -------------------===//

#include "quipc/Codegen/Toolchain.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/Errno.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/TargetParser/Host.h"

#include <atomic>
#include <csignal>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace llvm;
using namespace quipc;

static std::string hashOf(StringRef data) {
  return toHex(BLAKE3::hash(arrayRefFromStringRef(data)), /*LowerCase=*/true);
}

static Expected<std::string> readFile(StringRef path) {
  ErrorOr<std::unique_ptr<MemoryBuffer>> buffer = MemoryBuffer::getFile(path);
  if (!buffer)
    return createFileError(path, buffer.getError());
  return (*buffer)->getBuffer().str();
}

/// Writes a temporary file and renames it.
static Error writeFile(StringRef path, const Twine &contents) {
  return writeToOutput(path, [&](raw_ostream &stream) {
    stream << contents;
    return Error::success();
  });
}

/// An entry is the hash of its contents, then those.
static std::optional<std::string> readEntry(StringRef folder, StringRef key) {
  std::string name = hashOf(key);
  if (std::optional<std::string> entry =
          expectedToOptional(readFile((folder + "/" + name).str()))) {
    StringRef contents = StringRef(*entry).substr(name.size());
    if (StringRef(*entry).starts_with(hashOf(contents)))
      return contents.str();
  }
  return std::nullopt;
}

static Error writeEntry(StringRef folder, StringRef key, StringRef contents) {
  if (std::error_code error = sys::fs::create_directories(folder))
    return errorCodeToError(error);
  return writeFile((folder + "/" + hashOf(key)).str(),
                   hashOf(contents) + contents);
}

CodeCache::CodeCache(std::string stockFolder)
    : stockFolder(std::move(stockFolder)) {
  SmallString<128> path;
  if (std::optional<std::string> chosen =
          sys::Process::GetEnv("QUIPC_CACHE_DIR"))
    path = *chosen;
  else if (sys::path::cache_directory(path))
    sys::path::append(path, "quipc");
  folder = path.str();
}

std::optional<std::string> CodeCache::findInStock(StringRef key) const {
  return stockFolder.empty() ? std::nullopt : readEntry(stockFolder, key);
}

Error CodeCache::addToStock(StringRef key, StringRef code) const {
  return writeEntry(stockFolder, key, code);
}

Expected<std::string>
CodeCache::getOrBuild(StringRef key,
                      function_ref<Expected<std::string>()> build) const {
  if (std::optional<std::string> code = readEntry(folder, key))
    return *code;
  if (!builds)
    return createStringError("not in the cache");
  Expected<std::string> code = build();
  if (!code)
    return code;
  if (Error error = writeEntry(folder, key, *code))
    return createStringError("cannot write to the kernel cache '" + folder +
                             "': " + toString(std::move(error)) +
                             ". Set QUIPC_CACHE_DIR to another folder");
  return code;
}

CodeCache CodeCache::withoutBuilding() const {
  CodeCache reader = *this;
  reader.builds = false;
  return reader;
}

Forks::Forks(size_t count, unsigned processes,
             function_ref<void(size_t)> action) {
  using Counter = std::atomic<size_t>;
  void *shared = mmap(nullptr, sizeof(Counter), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED)
    return;
  Counter &next = *new (shared) Counter(0);
  while (children.size() < std::min<size_t>(count, processes)) {
    pid_t child = fork();
    if (child < 0)
      break;
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      for (size_t number = next++; number < count; number = next++)
        action(number);
      _exit(0);
    }
    children.push_back(child);
  }
  munmap(shared, sizeof(Counter));
}

Forks::~Forks() {
  for (pid_t child : children)
    sys::RetryAfterSignal(-1, waitpid, child, nullptr, 0);
}

static Expected<std::string> runHostCompiler(ArrayRef<std::string> words,
                                             StringRef source,
                                             ArrayRef<SourceFile> files,
                                             StringRef what) {
  SmallString<128> folder;
  if (std::error_code error = sys::fs::createUniqueDirectory("quipc", folder))
    return createStringError("cannot create a temporary folder: " +
                             error.message());
  scope_exit removeFolder([&] {
    consumeError(errorCodeToError(sys::fs::remove_directories(folder)));
  });
  std::string input = (folder + "/kernels.cpp").str(),
              output = (folder + "/kernels.so").str(),
              log = (folder + "/log").str();
  if (Error error = writeFile(input, source))
    return error;
  for (auto [name, text] : files)
    if (Error error = writeFile((folder + "/" + name).str(), text))
      return error;
  SmallVector<StringRef> command(words);
  command.append({input, "-o", output});
  std::string problem;
  if (sys::ExecuteAndWait(command.front(), command, std::nullopt,
                          {std::nullopt, StringRef(log), StringRef(log)}, 0, 0,
                          &problem) != 0)
    return createStringError(command.front() + " failed on the generated " +
                             what + ": " + problem +
                             expectedToOptional(readFile(log)).value_or(""));
  return readFile(output);
}

static Expected<SmallVector<std::string>> getHostCommand() {
  std::string name = sys::Process::GetEnv("CXX").value_or("c++");
  ErrorOr<std::string> compiler = sys::findProgramByName(name);
  if (!compiler)
    return createStringError(
        "the CPU target and --emit=lib need a C++ compiler, but '" + name +
        "' was not found. Install one, or set CXX");
  // Without contraction a value is the same in every kernel that computes it.
  return SmallVector<std::string>{*compiler,
                                  "-std=c++17",
                                  "-O2",
                                  "-ffp-contract=off",
                                  "-fno-math-errno",
                                  "-fno-trapping-math",
                                  "-fopenmp-simd",
                                  "-fPIC",
                                  "-shared",
                                  "-s"};
}

Expected<std::string> quipc::compileForHost(StringRef source,
                                            ArrayRef<SourceFile> files,
                                            const CodeCache &cache) {
  Expected<SmallVector<std::string>> command = getHostCommand();
  if (!command)
    return command.takeError();
  std::string key =
      sys::getProcessTriple() + join(*command, " ") + source.str();
  for (SourceFile file : files)
    key += file.text;
  return cache.getOrBuild(
      key, [&] { return runHostCompiler(*command, source, files, "kernels"); });
}

Expected<std::string> quipc::linkForHost(StringRef source,
                                         ArrayRef<std::string> flags) {
  Expected<SmallVector<std::string>> command = getHostCommand();
  if (!command)
    return command.takeError();
  append_range(*command, flags);
  return runHostCompiler(*command, source, {}, "library");
}

Expected<Nvrtc> Nvrtc::load(const std::string &path) {
  void *library = dlopen(path.c_str(), RTLD_NOW);
  if (!library)
    return createStringError(Twine("cannot load NVRTC: ") + dlerror() +
                             ". Pass its path with --nvrtc");
  if (!dlsym(library, "nvrtcGetCUBIN"))
    return createStringError("'" + path + "' is not NVRTC");
  return Nvrtc(library);
}

/// Calls an NVRTC function. Each returns 0 for success.
template <typename... Args>
static int call(void *library, const char *name, Args... args) {
  return reinterpret_cast<int (*)(Args...)>(dlsym(library, name))(args...);
}

Nvrtc::Nvrtc(void *library) : library(library) {
  call(library, "nvrtcVersion", &major, &minor);
}

static std::vector<std::string> listOptions(const GpuSource &source,
                                            StringRef architecture) {
  return {("--gpu-architecture=" + architecture).str(),
          "--std=c++17",
          source.contracts ? "--fmad=true" : "--fmad=false",
          "--minimal",
          "--disable-warnings",
          "--device-as-default-execution-space"};
}

Expected<std::string> Nvrtc::run(const GpuSource &source,
                                 StringRef architecture) const {
  std::vector<std::string> words = listOptions(source, architecture);
  // For a cache of its own, NVRTC would start the GPU's driver in each fork.
  if (std::pair(major, minor) >= std::pair(12, 9))
    words.emplace_back("--no-cache");
  SmallVector<const char *> options = map_to_vector(
      words, [](const std::string &word) { return word.c_str(); });
  SmallVector<const char *> texts, names;
  for (auto [name, text] : source.files) {
    names.push_back(name);
    texts.push_back(text);
  }
  void *program = nullptr;
  if (int status =
          call(library, "nvrtcCreateProgram", &program, source.text.c_str(),
               "kernel.cu", static_cast<int>(texts.size()), texts.data(),
               names.data()))
    return createStringError("NVRTC cannot create a program: error " +
                             Twine(status));
  scope_exit destroy([&] { call(library, "nvrtcDestroyProgram", &program); });
  auto fetch = [&](const std::string &what) {
    size_t size = 0;
    call(library, ("nvrtcGet" + what + "Size").c_str(), program, &size);
    std::string data(size, '\0');
    call(library, ("nvrtcGet" + what).c_str(), program, data.data());
    return what == "CUBIN" ? data : StringRef(data).rtrim('\0').str();
  };
  if (call(library, "nvrtcCompileProgram", program,
           static_cast<int>(options.size()), options.data()) != 0)
    return createStringError("NVRTC failed on a generated kernel: " +
                             fetch("ProgramLog"));
  return fetch(architecture.starts_with("compute") ? "PTX" : "CUBIN");
}

std::string Nvrtc::describe(const GpuSource &source,
                            StringRef architecture) const {
  std::string key =
      formatv("NVRTC {0} {1} {2}", major,
              join(listOptions(source, architecture), " "), source.text);
  for (SourceFile file : source.files)
    key += file.text;
  return key;
}

Expected<std::string> Nvrtc::compile(const GpuSource &source,
                                     StringRef architecture,
                                     const CodeCache &cache) const {
  std::string key = describe(source, architecture);
  if (std::optional<std::string> code = cache.findInStock(key))
    return *code;
  return cache.getOrBuild(std::to_string(minor) + key,
                          [&] { return run(source, architecture); });
}

Error Nvrtc::addToStock(const GpuSource &source, StringRef architecture,
                        const CodeCache &cache) const {
  Expected<std::string> code = run(source, architecture);
  return code ? cache.addToStock(describe(source, architecture), *code)
              : code.takeError();
}
