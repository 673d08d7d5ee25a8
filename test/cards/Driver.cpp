// A driver without a card. cuDNN compiles its plans only if it can open one.

namespace {

constexpr int success = 0, noDevice = 100, notFound = 500;
char anyHandle;

} // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
extern "C" {

int cuDriverGetVersion(int *version) {
  *version = 13000;
  return success;
}
int cuInit() { return noDevice; }
int cuGetExportTable() { return noDevice; }
int cuGetProcAddress_v2(const char *, void **function) {
  *function = nullptr;
  return notFound;
}
int cuGetProcAddress(const char *name, void **function) {
  return cuGetProcAddress_v2(name, function);
}
int cuLibraryLoadData(void **library) {
  *library = &anyHandle;
  return success;
}
int cuLibraryGetKernel(void **kernel) {
  *kernel = &anyHandle;
  return success;
}

} // extern "C"
// NOLINTEND(readability-identifier-naming)
