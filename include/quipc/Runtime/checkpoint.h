/* Moves a trainer's tensors to and from files. Each call waits for the
 * trainer's queued runs. The caller's own GPU work on its tensors must have
 * finished. */

#ifndef QUIPC_RUNTIME_CHECKPOINT_H
#define QUIPC_RUNTIME_CHECKPOINT_H

#include "quipc/Runtime/quipc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Fills every PARAMETER, FROZEN and BUFFER tensor from the safetensors file's
 * tensor of the same name, type and shape, and refreshes the trainer. */
QUIPC_API quipc_status quipc_trainer_load_weights(quipc_trainer *trainer,
                                                  const char *path);

/* Writes all that training has changed into `folder`, which is created if need
 * be. `extra` is null or the caller's own JSON text, which is kept as it is.
 * However the call ends, the folder holds its earlier checkpoint or this one,
 * and its other files are left alone. */
QUIPC_API quipc_status quipc_trainer_save_checkpoint(quipc_trainer *trainer,
                                                     const char *folder,
                                                     const char *extra);

/* Restores a checkpoint, and refreshes the trainer, whose frozen tensors must
 * be filled in already. A checkpoint that is damaged, or of another model or
 * optimizer, is refused before anything is changed. */
QUIPC_API quipc_status quipc_trainer_load_checkpoint(quipc_trainer *trainer,
                                                     const char *folder);

/* The text that was saved with a checkpoint; "{}" if there was none. It is
 * valid until this thread calls this function again. */
QUIPC_API quipc_status quipc_checkpoint_extra(const char *folder,
                                              const char **extra);

#ifdef __cplusplus
}
#endif

#endif /* QUIPC_RUNTIME_CHECKPOINT_H */
