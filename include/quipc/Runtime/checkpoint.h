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

/* Fails as a save would if `folder` is not fit for one, or its disk is too
 * full. It creates the folder, and changes no checkpoint. */
QUIPC_API quipc_status quipc_trainer_check_folder(quipc_trainer *trainer,
                                                  const char *folder);

/* Restores a checkpoint, and refreshes the trainer, whose frozen tensors must
 * be filled in already. A checkpoint that is damaged, or of another model or
 * optimizer, is refused before anything is changed. */
QUIPC_API quipc_status quipc_trainer_load_checkpoint(quipc_trainer *trainer,
                                                     const char *folder);

/* A dense row-major tensor in the caller's memory on the host. */
typedef struct quipc_host_tensor {
  const char *name;
  quipc_dtype dtype;
  const int64_t *shape;
  size_t rank;
  void *data;
} quipc_host_tensor;

/* Also stores `held` among the weights: frozen tensors that the caller has
 * edited, or any that the trainer lacks. A load then restores a FROZEN tensor
 * of such a name, where it would compare it. */
QUIPC_API quipc_status quipc_trainer_save_checkpoint_holding(
    quipc_trainer *trainer, const char *folder, const char *extra,
    const quipc_host_tensor *held, size_t count);

/* Leaves the FROZEN tensors that `held` names to the caller, and fills each
 * `data` from the checkpoint's weights. Null `data` is for a FROZEN or BUFFER
 * tensor that is not among those, and that the caller has checked itself.
 * Without `hyperparameters` those too are the caller's to check and to set. */
QUIPC_API quipc_status quipc_trainer_load_checkpoint_holding(
    quipc_trainer *trainer, const char *folder, const quipc_host_tensor *held,
    size_t count, int hyperparameters);

/* The text that was saved with a checkpoint; "{}" if there was none. It is
 * valid until this thread calls this function again. */
QUIPC_API quipc_status quipc_checkpoint_extra(const char *folder,
                                              const char **extra);

#ifdef __cplusplus
}
#endif

#endif /* QUIPC_RUNTIME_CHECKPOINT_H */
