//===- Toolchain.h - From kernel text to machine code -----------*- C++ -*-===//

#ifndef QUIPC_CODEGEN_TOOLCHAIN_H
#define QUIPC_CODEGEN_TOOLCHAIN_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/Program.h"

#include <string>

namespace quipc {

/// Compiled code on disk, under a hash of all that went into it. Several
/// processes may share the folder, and a damaged entry is built again.
class CodeCache {
public:
  /// $QUIPC_CACHE_DIR, or else quipc in the user's cache folder. The stock is
  /// what the build has compiled.
  explicit CodeCache(std::string stockFolder);

  std::optional<std::string> findInStock(llvm::StringRef key) const;
  llvm::Error addToStock(llvm::StringRef key, llvm::StringRef code) const;

  llvm::Expected<std::string>
  getOrBuild(llvm::StringRef key,
             llvm::function_ref<llvm::Expected<std::string>()> build) const;

  /// The same cache, for which a missing entry is an error.
  CodeCache withoutBuilding() const;

private:
  std::string folder, stockFolder;
  bool builds = true;
};

/// Calls `action` with each number below `count`, in up to `processes` forks of
/// this process. Nothing says whether a call was made, or how it ended.
class Forks {
public:
  Forks(size_t count, unsigned processes,
        llvm::function_ref<void(size_t)> action);
  Forks(const Forks &) = delete;
  /// Waits for them.
  ~Forks();

private:
  llvm::SmallVector<llvm::sys::procid_t> children;
};

struct SourceFile {
  const char *name, *text;
};

/// Gives a shared object, built by $CXX or else c++. It may include `files`.
llvm::Expected<std::string> compileForHost(llvm::StringRef source,
                                           llvm::ArrayRef<SourceFile> files,
                                           const CodeCache &cache);

/// The same with further flags, and without files or the cache.
llvm::Expected<std::string> linkForHost(llvm::StringRef source,
                                        llvm::ArrayRef<std::string> flags);

struct GpuSource {
  std::string text;
  /// What it may include.
  llvm::ArrayRef<SourceFile> files;
  /// Whether multiplications and additions may be fused. Without that, a value
  /// is the same in every kernel that computes it.
  bool contracts = false;
};

/// As NVRTC names a cubin's target. A specific one runs on no other capability.
inline std::string nameArchitecture(unsigned capability, bool isSpecific) {
  return "sm_" + std::to_string(capability) + (isSpecific ? "a" : "");
}

/// NVIDIA's run-time compiler, which needs no GPU.
class Nvrtc {
public:
  static llvm::Expected<Nvrtc> load(const std::string &path);

  /// Gives a cubin for "sm_90", or PTX for "compute_80". Safe to call from
  /// several threads.
  llvm::Expected<std::string> compile(const GpuSource &source,
                                      llvm::StringRef architecture,
                                      const CodeCache &cache) const;
  /// For all of this NVRTC's major release, whose drivers run the same cubins.
  llvm::Error addToStock(const GpuSource &source, llvm::StringRef architecture,
                         const CodeCache &cache) const;

private:
  explicit Nvrtc(void *library);
  /// All that the code depends on but the minor version.
  std::string describe(const GpuSource &source,
                       llvm::StringRef architecture) const;
  llvm::Expected<std::string> run(const GpuSource &source,
                                  llvm::StringRef architecture) const;

  void *library;
  int major = 0, minor = 0;
};

} // namespace quipc

#endif // QUIPC_CODEGEN_TOOLCHAIN_H
