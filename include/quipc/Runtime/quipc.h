/* The C API of the quipc runtime. A trainer is used by one thread at a time. */

#ifndef QUIPC_RUNTIME_QUIPC_H
#define QUIPC_RUNTIME_QUIPC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QUIPC_API __attribute__((visibility("default")))

typedef struct quipc_artifact quipc_artifact;
typedef struct quipc_trainer quipc_trainer;
typedef struct quipc_result quipc_result;

typedef enum quipc_status {
  QUIPC_OK,
  QUIPC_INVALID_ARGUMENT,
  QUIPC_INVALID_ARTIFACT,
  QUIPC_OUT_OF_MEMORY,
  QUIPC_DEVICE_ERROR,
  QUIPC_INDEX_OUT_OF_RANGE
} quipc_status;

typedef enum quipc_dtype {
  QUIPC_BOOL,
  QUIPC_U8,
  QUIPC_I8,
  QUIPC_I16,
  QUIPC_I32,
  QUIPC_I64,
  QUIPC_F16,
  QUIPC_BF16,
  QUIPC_F32,
  QUIPC_F64
} quipc_dtype;

/* The first eight are named after their parameter. */
typedef enum quipc_role {
  QUIPC_ROLE_PARAMETER,         /* trainable, in the module's type */
  QUIPC_ROLE_MASTER,            /* f32 copy of a 16-bit parameter */
  QUIPC_ROLE_WORKING_COPY,      /* 16-bit copy of an f32 parameter */
  QUIPC_ROLE_GRADIENT,          /* unscaled and unclipped; f32 or f64 */
  QUIPC_ROLE_FIRST_MOMENT,      /* exp_avg, or SGD's momentum_buffer */
  QUIPC_ROLE_SECOND_MOMENT,     /* exp_avg_sq */
  QUIPC_ROLE_MAX_SECOND_MOMENT, /* max_exp_avg_sq */
  QUIPC_ROLE_STEP_COUNT,        /* f32; equal throughout a parameter group */
  QUIPC_ROLE_FROZEN,            /* a module tensor that is only read */
  QUIPC_ROLE_BUFFER, /* a module tensor that the forward pass writes */
  QUIPC_ROLE_INPUT,
  QUIPC_ROLE_HYPERPARAMETERS,
  QUIPC_ROLE_RANDOM_STATE, /* i64 [2]: the seed and the steps drawn so far */
  QUIPC_ROLE_LOSS,         /* f64 */
  QUIPC_ROLE_GRAD_NORM,    /* f64 */
  QUIPC_ROLE_SKIPPED,      /* bool */
  QUIPC_ROLE_INDEX_FAULT,
  QUIPC_ROLE_INTERNAL,
  QUIPC_ROLE_LOSS_SCALE, /* f64 [2]: the scale, and the clean steps since it
                            changed */
  QUIPC_ROLE_METRIC      /* f64 */
} quipc_role;

typedef enum quipc_hyperparameter {
  QUIPC_LR,
  QUIPC_WEIGHT_DECAY,
  QUIPC_BETA1,
  QUIPC_BETA2,
  QUIPC_EPS,
  QUIPC_MOMENTUM,
  QUIPC_DAMPENING,
  QUIPC_MAX_GRAD_NORM /* read from group 0 */
} quipc_hyperparameter;

/* The pointers live as long as the artifact. */
typedef struct quipc_tensor_info {
  const char *name;
  quipc_role role;
  quipc_dtype dtype;
  const int64_t *shape;
  size_t rank;
  size_t bytes;
} quipc_tensor_info;

/* Dense row-major data, on the host or on the trainer's GPU. */
typedef struct quipc_input {
  const void *data;
  size_t bytes;
  int on_device;
} quipc_input;

typedef struct quipc_metrics {
  double loss;
  double grad_norm; /* before clipping; set by "step" alone */
  int skipped;      /* set by "step" alone */
} quipc_metrics;

/* Why this thread's last call failed. */
QUIPC_API const char *quipc_last_error(void);

/* Copies and verifies the bytes of a .quip file. */
QUIPC_API quipc_status quipc_artifact_load(const void *data, size_t bytes,
                                           quipc_artifact **artifact);
QUIPC_API void quipc_artifact_destroy(quipc_artifact *artifact);
QUIPC_API const char *quipc_artifact_plan(const quipc_artifact *artifact);
QUIPC_API size_t quipc_artifact_tensor_count(const quipc_artifact *artifact);
QUIPC_API quipc_status quipc_artifact_tensor_info(
    const quipc_artifact *artifact, size_t tensor, quipc_tensor_info *info);

/* Allocates all memory and builds the "step" graph. `device` is a CUDA ordinal,
 * and 0 for the CPU target. `lent` is null, or has an entry per tensor: null,
 * or for a FROZEN or BUFFER tensor the caller's memory on that device, aligned
 * to 16 bytes, which must outlive the trainer. The artifact may be destroyed
 * afterwards. Fill in the tensors, then call quipc_trainer_refresh. */
QUIPC_API quipc_status quipc_trainer_create(const quipc_artifact *artifact,
                                            int device, void *const *lent,
                                            quipc_trainer **trainer);

/* Switches to an artifact of the same model and optimizer with more programs.
 * State, hyperparameters and module tensors of the same name stay where they
 * are; `lent` serves new module tensors. All other memory is freed before its
 * replacement is allocated. On failure the trainer keeps its artifact and its
 * state. Either way, call quipc_trainer_refresh afterwards. */
QUIPC_API quipc_status quipc_trainer_reload(quipc_trainer *trainer,
                                            const quipc_artifact *artifact,
                                            void *const *lent);

/* Waits for the trainer's queued work. */
QUIPC_API void quipc_trainer_destroy(quipc_trainer *trainer);

/* The tensor's address on the trainer's device. */
QUIPC_API quipc_status quipc_trainer_tensor_data(quipc_trainer *trainer,
                                                 size_t tensor, void **data);

/* A new DLManagedTensor, which keeps its memory alive beyond the trainer. */
QUIPC_API quipc_status quipc_trainer_tensor_dlpack(quipc_trainer *trainer,
                                                   size_t tensor,
                                                   void **managed_tensor);

/* Takes effect from the next run. */
QUIPC_API quipc_status
quipc_trainer_set_hyperparameter(quipc_trainer *trainer, size_t group,
                                 quipc_hyperparameter which, double value);

/* Derives again all that is computed from weights and buffers. Needed after
 * writing to them. Waits for `stream`, and reports an index out of range. */
QUIPC_API quipc_status quipc_trainer_refresh(quipc_trainer *trainer,
                                             void *stream);

/* Queues "step", "gradients", "evaluate" or "gradients_without_dropout" on the
 * cudaStream_t `stream`; the CPU target runs it at once. `inputs` follow the
 * order of the INPUT tensors. Host inputs may be reused on return, device
 * inputs in stream order. If an earlier run is found to have met an index out
 * of range, and nobody has been told, this call reports that instead and queues
 * nothing. */
QUIPC_API quipc_status quipc_trainer_run(quipc_trainer *trainer,
                                         const char *program,
                                         const quipc_input *inputs,
                                         size_t input_count, void *stream,
                                         quipc_result **result);

/* Waits for that run. A result outlives later runs and its trainer. */
QUIPC_API quipc_status quipc_result_wait(quipc_result *result,
                                         quipc_metrics *metrics);
QUIPC_API void quipc_result_destroy(quipc_result *result);

#ifdef __cplusplus
}
#endif

#endif /* QUIPC_RUNTIME_QUIPC_H */
