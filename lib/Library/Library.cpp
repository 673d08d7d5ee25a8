//===- Library.cpp - A training step that C programs link -----------------===//

#include "quipc/Library/Library.h"
#include "Interface.h"
#include "quipc/Codegen/Toolchain.h"
#include "quipc/Target/Cuda.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"

#include <dlfcn.h>
#include <link.h>

using namespace llvm;
using namespace quipc;

/// All back ends: a process has one runtime, which serves every library.
static constexpr StringLiteral kRuntimeLibraries[] = {
    "libquipc_runtime.so", "libquipc_cpu.so", "libquipc_cuda.so",
    "libquipc_cuda12.so"};
static constexpr StringLiteral kRuntimeHeaders[] = {
    "quipc/Runtime/quipc.h", "quipc/Runtime/checkpoint.h",
    "quipc/Runtime/torch.h"};

std::string quipc::deriveLibraryName(StringRef path) {
  return toIdentifier(sys::path::stem(path), "model");
}

Error quipc::checkLibraryName(StringRef name) {
  if (name != toIdentifier(name, "model"))
    return createStringError(
        "'" + name +
        "' cannot name a library: use at most 128 ASCII letters and digits, "
        "with single '_' between words, and start with a letter");
  // Their files or symbols would hide those that the library itself needs.
  if (is_contained({"c", "stddef", "stdint", "features", "quipc", "quipc_cpu",
                    "quipc_cuda", "quipc_cuda12", "quipc_runtime",
                    "quipc_trainer", "quipc_result", "quipc_artifact"},
                   name))
    return createStringError("the name '" + name +
                             "' is taken: choose another with --name");
  return Error::success();
}

/// The paths of the libraries that a back end needs beyond the system's own.
static Expected<std::vector<std::string>>
findDependencies(const std::string &backend) {
  if (!dlopen(backend.c_str(), RTLD_LAZY))
    return createStringError(Twine("cannot load the back end: ") + dlerror());
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info *library, size_t, void *found) {
        static_cast<decltype(paths) *>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  Dl_info libc{};
  dladdr(dlsym(RTLD_DEFAULT, "gnu_get_libc_version"), &libc);
  erase_if(paths, [&](StringRef path) {
    return !sys::path::is_absolute(path) ||
           sys::path::filename(path).starts_with("ld-") ||
           is_contained(kRuntimeLibraries, sys::path::filename(path)) ||
           sys::path::parent_path(path) ==
               sys::path::parent_path(libc.dli_fname);
  });
  return paths;
}

static Expected<std::string> link(StringRef source,
                                  const LibraryOptions &options,
                                  ArrayRef<std::string> dependencies) {
  std::vector<std::string> flags = {"-iquote",
                                    options.installation + "/include",
                                    "-fvisibility=hidden",
                                    "-Wl,-soname,lib" + options.name + ".so",
                                    "-Wl,--no-as-needed,--enable-new-dtags",
                                    options.installation +
                                        "/lib/libquipc_runtime.so",
                                    "-ldl"};
  SetVector<StringRef> folders;
  folders.insert("$ORIGIN");
  for (StringRef path : dependencies)
    folders.insert(sys::path::parent_path(path));
  for (StringRef folder : folders)
    flags.insert(flags.end(), {"-Xlinker", ("-rpath=" + folder).str()});
  return linkForHost(source, flags);
}

/// Replaces a file whole, so a program that has the old one loaded goes on.
static Error writeFile(const std::string &path, StringRef contents) {
  if (std::error_code error =
          sys::fs::create_directories(sys::path::parent_path(path)))
    return createFileError(sys::path::parent_path(path), error);
  if (Error error = writeToOutput(path, [&](raw_ostream &out) {
        out << contents;
        return Error::success();
      }))
    return error;
  if (!StringRef(path).ends_with(".so"))
    return Error::success();
  return errorCodeToError(sys::fs::setPermissions(
      path, sys::fs::perms(sys::fs::all_all & ~sys::fs::getUmask())));
}

static Error copyFiles(ArrayRef<StringLiteral> names, const std::string &from,
                       const std::string &to) {
  for (StringRef name : names) {
    auto file = MemoryBuffer::getFile(from + "/" + name);
    if (!file)
      return createFileError(from + "/" + name, file.getError());
    if (Error error = writeFile(to + "/" + name.str(), (*file)->getBuffer()))
      return error;
  }
  return Error::success();
}

Expected<bool> quipc::writeLibrary(StringRef bytes,
                                   const LibraryOptions &options) {
  const std::string &name = options.name, folder = options.folder + "/";
  std::string package = folder + name + "Config.cmake",
              header = folder + name + ".h",
              library = folder + "lib" + name + ".so",
              weights = folder + getWeightsFileName(name);
  for (const std::string &path : {header, library, weights})
    if (sys::fs::exists(path) && !sys::fs::exists(package))
      return createStringError("'" + path +
                               "' is not part of a generated library, and "
                               "would be lost");

  auto artifact = unpackArtifact(bytes);
  if (!artifact)
    return artifact.takeError();
  Expected<std::vector<std::string>> dependencies =
      findDependencies(options.installation + "/lib/" +
                       ((*artifact)->target == fb::Target::Cuda
                            ? target::chooseCudaRelease()->backend
                            : "libquipc_cpu.so"));
  if (!dependencies)
    return dependencies.takeError();
  LibraryText text = generateLibraryText(
      **artifact, bytes, name, map_to_vector(*dependencies, [](StringRef path) {
        return sys::path::filename(path).str();
      }));
  Expected<std::string> code = link(text.source, options, *dependencies);
  if (!code)
    return code.takeError();

  // The package marks the others as ours. The weights are likeliest to fail.
  if (Error error = writeFile(package, text.cmakePackage))
    return error;
  Expected<bool> hasWeights =
      writeInitialWeights(bytes, options.archive, weights);
  if (!hasWeights)
    return hasWeights;
  if (Error error =
          copyFiles(kRuntimeLibraries, options.installation + "/lib", folder))
    return error;
  if (Error error =
          copyFiles(kRuntimeHeaders, options.installation + "/include", folder))
    return error;
  if (Error error = writeFile(header, text.header))
    return error;
  if (Error error = writeFile(library, *code))
    return error;
  return hasWeights;
}
