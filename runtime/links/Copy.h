// NVRTC reads this too, so it includes nothing.

#ifndef QUIPC_RUNTIME_LINKS_COPY_H
#define QUIPC_RUNTIME_LINKS_COPY_H

namespace quipc::runtime {

struct Copy {
  void *destination;
  const void *source;
  decltype(sizeof 0) bytes;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_LINKS_COPY_H
