// Part of the build: compiles one of the runtime's CUDA files with NVRTC, and
// writes the code as a list of numbers. No toolkit is needed for that.
//
// Usage: quipc-compile-kernels SOURCE OUTPUT ARCHITECTURE [OPTION...]

#include <fstream>
#include <iostream>
#include <nvrtc.h>
#include <string>
#include <vector>

static std::string fetch(nvrtcProgram program, auto getSize, auto get) {
  size_t bytes = 0;
  getSize(program, &bytes);
  std::string data(bytes, '\0');
  get(program, data.data());
  return data;
}

int main(int count, char **words) {
  if (count < 4)
    return 2;
  std::string source = std::string("#include \"") + words[1] + "\"",
              architecture = words[3],
              target = "--gpu-architecture=" + architecture;
  std::vector<const char *> options{
      "--std=c++17", "--device-as-default-execution-space", target.c_str()};
  options.insert(options.end(), words + 4, words + count);
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 0, nullptr,
                     nullptr);
  nvrtcResult result = nvrtcCompileProgram(
      program, static_cast<int>(options.size()), options.data());
  std::string log = fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
  // The assembler only mentions that it has made the tensor cores wait.
  if (result != NVRTC_SUCCESS ||
      log.find("Performance Loss") != std::string::npos) {
    std::cerr << words[1] << ": " << nvrtcGetErrorString(result) << "\n"
              << log << "\n";
    return 1;
  }
  std::ofstream output(words[2]);
  for (unsigned char byte :
       architecture.starts_with("compute")
           ? fetch(program, nvrtcGetPTXSize, nvrtcGetPTX)
           : fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN))
    output << unsigned{byte} << ",";
  nvrtcDestroyProgram(&program);
  return output.flush() ? 0 : 1;
}
