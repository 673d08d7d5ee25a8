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
  QUIPC_INDEX_OUT_OF_RANGE,
  /* A device or a rank stalled, or the caller aborted. No weight has changed.
   */
  QUIPC_ABORTED,
  /* Not a failure: see quipc_options.poll_seconds. */
  QUIPC_PENDING,
  /* Weights or a checkpoint that are damaged, or another model's. */
  QUIPC_INVALID_FILE,
  QUIPC_IO_ERROR,
  /* quipc_trainer_reload: the artifact is of another model, optimizer or
   * devices. */
  QUIPC_STATE_DIFFERS
} quipc_status;

typedef enum quipc_target { QUIPC_TARGET_CPU, QUIPC_TARGET_CUDA } quipc_target;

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
  QUIPC_F64,
  QUIPC_E4M3 /* only in a quipc_timing */
} quipc_dtype;

/* The first four are named after their parameter. A step leaves the gradient
 * of a parameter that is in no group unscaled and clipped. */
typedef enum quipc_role {
  QUIPC_ROLE_PARAMETER,    /* trainable, in the module's type */
  QUIPC_ROLE_MASTER,       /* f32; counts where it rounds to that */
  QUIPC_ROLE_WORKING_COPY, /* 16-bit copy of an f32 parameter */
  QUIPC_ROLE_GRADIENT,     /* unscaled and unclipped; f32 or f64 */
  /* Named "SLOT/PARAMETER", such as "first_moment/head.bias". The slot
   * "step_count" is f32, and equal throughout a parameter group. */
  QUIPC_ROLE_OPTIMIZER_STATE,
  QUIPC_ROLE_FROZEN = 8, /* a module tensor that is only read */
  QUIPC_ROLE_BUFFER,     /* a module tensor that the forward pass writes */
  QUIPC_ROLE_INPUT,
  QUIPC_ROLE_HYPERPARAMETERS,
  QUIPC_ROLE_RANDOM_STATE, /* i64 [2]: the seed and the steps drawn so far */
  QUIPC_ROLE_LOSS,         /* f64 */
  QUIPC_ROLE_GRAD_NORM,    /* f64 */
  QUIPC_ROLE_SKIPPED,      /* bool */
  QUIPC_ROLE_INDEX_FAULT,
  QUIPC_ROLE_INTERNAL,
  QUIPC_ROLE_LOSS_SCALE, /* f64 [2]: the scale and the clean steps so far */
  QUIPC_ROLE_METRIC      /* f64 */
} quipc_role;

/* The usual hyperparameters. Each stands for its name in lower case, as "lr".
 */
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

/* How data crosses from one device to another on the CUDA target. */
typedef enum quipc_link {
  QUIPC_LINK_AUTOMATIC, /* $QUIPC_LINK, or else peer wherever that works */
  QUIPC_LINK_PEER,
  QUIPC_LINK_STAGED /* through pinned host memory */
} quipc_link;

typedef enum quipc_combiner { QUIPC_SUM, QUIPC_MAX, QUIPC_MIN } quipc_combiner;

/* Combines `count` elements in place with those of the same device of all other
 * ranks, and returns 0, or else gives up within a time-out of its own. Each
 * device calls it from its own thread. */
typedef int (*quipc_all_reduce)(void *context, size_t device, void *data,
                                size_t count, quipc_dtype dtype,
                                quipc_combiner combiner);

/* Fills `data` with the bytes [offset, offset + bytes) of a sharded tensor, all
 * of which `rank` holds, and returns 0, or else gives up. That rank can get
 * them from quipc_trainer_read. */
typedef int (*quipc_read_shard)(void *context, size_t rank, size_t tensor,
                                size_t offset, void *data, size_t bytes);

#define QUIPC_NCCL_ID_BYTES 128

/* Start from `{sizeof(quipc_options)}`: zero is each field's default. Fields
 * are only ever appended. */
typedef struct quipc_options {
  size_t size;
  /* A CUDA ordinal for each of the artifact's devices, repeats allowed. Null
   * means 0, 1, 2 and so on. For the CPU target: null, or all 0. */
  const int *devices;
  size_t device_count;
  /* Null, or an entry per tensor: null, or for a FROZEN or BUFFER tensor the
   * caller's memory on that tensor's device, aligned to 16 bytes, which must
   * outlive the trainer. */
  void *const *lent;
  quipc_link link;
  /* How long devices and ranks may wait for each other with no progress before
   * the run is aborted. 0 means $QUIPC_TIMEOUT, or else 600. */
  double timeout_seconds;
  /* If not 0, quipc_trainer_run, quipc_trainer_wait and quipc_result_wait
   * return QUIPC_PENDING, having done nothing, once they have waited this long
   * for a GPU. The caller can then look for signals, and repeat the call. */
  double poll_seconds;
  /* The rest is for an artifact of several ranks. */
  size_t rank;
  /* CUDA target: an id per device, made by quipc_nccl_id on one rank. */
  const void *nccl_ids;
  /* CPU target. */
  quipc_all_reduce all_reduce;
  void *all_reduce_context;
  /* Needed to read all of a sharded tensor, and so for checkpoints. */
  quipc_read_shard read_shard;
  void *read_shard_context;
} quipc_options;

/* Tensors that differ only in `device` are replicas. The first of them is the
 * one to fill in: quipc_trainer_refresh copies it to the others. The pointers
 * live as long as the artifact. */
typedef struct quipc_tensor_info {
  const char *name;
  quipc_role role;
  quipc_dtype dtype;
  const int64_t *shape;
  size_t rank;
  size_t bytes;
  const char *variant; /* of an INPUT of the programs "NAME:variant", or "" */
  size_t device;       /* an index into quipc_options.devices */
  size_t first;        /* the first replica, which may be this tensor */
} quipc_tensor_info;

/* What a rank holds of a tensor: its bytes [offset, offset + bytes), which lie
 * `place` bytes into the tensor's memory of `stored_bytes`. */
typedef struct quipc_share {
  int is_sharded;
  size_t offset, bytes, place, stored_bytes;
} quipc_share;

/* Dense row-major data, on the host or on any GPU. Host data may be reused once
 * the call returns. GPU data is read in the order of the cudaStream_t `stream`,
 * which belongs to that GPU. */
typedef struct quipc_input {
  const void *data;
  size_t bytes;
  int on_device;
  void *stream;
} quipc_input;

typedef struct quipc_metrics {
  double loss;
  double grad_norm; /* before clipping; set by "step" alone */
  int skipped;      /* set by "step" alone */
} quipc_metrics;

/* One launch, library call or link of a program. */
typedef struct quipc_timing {
  size_t device;
  /* "kernel", "matmul", "attention", "convolution", "send", "receive",
   * "all_reduce", "all_gather", "reduce_scatter" or "agree". The last six
   * include their waits. */
  const char *kind;
  const char *name;   /* a kernel's symbol, or a library call's shapes */
  const char *module; /* the module path, or "" */
  double seconds;
  double bytes;      /* of its operands */
  double flops;      /* 0 but for library calls */
  quipc_dtype dtype; /* of a library call's operands */
} quipc_timing;

/* Why this thread's last call failed. */
QUIPC_API const char *quipc_last_error(void);

/* Copies and verifies the bytes of a .quip file. */
QUIPC_API quipc_status quipc_artifact_load(const void *data, size_t bytes,
                                           quipc_artifact **artifact);
QUIPC_API void quipc_artifact_destroy(quipc_artifact *artifact);
QUIPC_API const char *quipc_artifact_plan(const quipc_artifact *artifact);
QUIPC_API quipc_target quipc_artifact_target(const quipc_artifact *artifact);
QUIPC_API size_t quipc_artifact_device_count(const quipc_artifact *artifact);
QUIPC_API size_t quipc_artifact_rank_count(const quipc_artifact *artifact);
QUIPC_API size_t quipc_artifact_group_count(const quipc_artifact *artifact);
/* Those of its optimizer, and "max_grad_norm" if it clips. Null past the last.
 */
QUIPC_API const char *
quipc_artifact_hyperparameter_name(const quipc_artifact *artifact,
                                   size_t index);
QUIPC_API size_t quipc_artifact_tensor_count(const quipc_artifact *artifact);
QUIPC_API quipc_status quipc_artifact_tensor_info(
    const quipc_artifact *artifact, size_t tensor, quipc_tensor_info *info);
QUIPC_API quipc_status
quipc_artifact_tensor_share(const quipc_artifact *artifact, size_t tensor,
                            size_t rank, quipc_share *share);
/* Whether quipc_trainer_refresh computes something from this PARAMETER or
 * FROZEN tensor, such as a 16-bit copy. */
QUIPC_API int quipc_artifact_derives_from(const quipc_artifact *artifact,
                                          size_t tensor);
/* Whether the plan has this tensor in pinned host memory, which the runtime
 * allocates and the device can address. Do not lend memory for it. */
QUIPC_API int quipc_artifact_on_host(const quipc_artifact *artifact,
                                     size_t tensor);
/* Null past the last program. */
QUIPC_API const char *
quipc_artifact_program_name(const quipc_artifact *artifact, size_t program);

/* Writes QUIPC_NCCL_ID_BYTES bytes, which serve one device of one trainer. */
QUIPC_API quipc_status quipc_nccl_id(void *id);

/* Allocates all memory, tests the links and builds the "step" graphs. `options`
 * may be null. All ranks call this together. The artifact may be destroyed
 * afterwards. Fill in the tensors, then call quipc_trainer_refresh. */
QUIPC_API quipc_status quipc_trainer_create(const quipc_artifact *artifact,
                                            const quipc_options *options,
                                            quipc_trainer **trainer);

/* Switches to an artifact of the same model and optimizer with more programs.
 * State, hyperparameters and module tensors of the same name and device stay
 * where they are; `lent` serves new module tensors. All other memory is freed
 * before its replacement is allocated. On failure the trainer keeps its
 * artifact and its state. Either way, call quipc_trainer_refresh afterwards. */
QUIPC_API quipc_status quipc_trainer_reload(quipc_trainer *trainer,
                                            const quipc_artifact *artifact,
                                            void *const *lent);

/* Moves each FROZEN or BUFFER tensor that has an entry in `lent` to that
 * memory, and copies no value. It waits for the queued runs, after which the
 * earlier memory is not used again. Call quipc_trainer_refresh afterwards,
 * which then builds the graphs anew. */
QUIPC_API quipc_status quipc_trainer_lend(quipc_trainer *trainer,
                                          void *const *lent);

/* Waits for the trainer's queued work. */
QUIPC_API void quipc_trainer_destroy(quipc_trainer *trainer);

/* The artifact in use, until the next reload. The trainer owns it. */
QUIPC_API const quipc_artifact *
quipc_trainer_artifact(const quipc_trainer *trainer);

/* The tensor's address on its device. */
QUIPC_API quipc_status quipc_trainer_tensor_data(quipc_trainer *trainer,
                                                 size_t tensor, void **data);

/* A new DLManagedTensor, which keeps its memory alive beyond the trainer. That
 * of a sharded tensor is flat, and has its `stored_bytes`. */
QUIPC_API quipc_status quipc_trainer_tensor_dlpack(quipc_trainer *trainer,
                                                   size_t tensor,
                                                   void **managed_tensor);

/* Copy the bytes [offset, offset + bytes) of a tensor to or from the host,
 * after all queued runs. The caller's own GPU work on the tensor must have
 * finished. A write reaches all replicas, and needs a quipc_trainer_refresh
 * afterwards. Of a sharded tensor it keeps what this rank holds.
 * Hyperparameters have calls of their own. */
QUIPC_API quipc_status quipc_trainer_read(quipc_trainer *trainer, size_t tensor,
                                          size_t offset, void *data,
                                          size_t bytes);
QUIPC_API quipc_status quipc_trainer_write(quipc_trainer *trainer,
                                           size_t tensor, size_t offset,
                                           const void *data, size_t bytes);

/* Takes effect from the next run. A hyperparameter that the artifact does not
 * have is an error. */
QUIPC_API quipc_status quipc_trainer_set_named_hyperparameter(
    quipc_trainer *trainer, size_t group, const char *name, double value);
QUIPC_API quipc_status quipc_trainer_get_named_hyperparameter(
    quipc_trainer *trainer, size_t group, const char *name, double *value);
QUIPC_API quipc_status
quipc_trainer_set_hyperparameter(quipc_trainer *trainer, size_t group,
                                 quipc_hyperparameter which, double value);
QUIPC_API quipc_status
quipc_trainer_get_hyperparameter(quipc_trainer *trainer, size_t group,
                                 quipc_hyperparameter which, double *value);

/* Below, `streams` has a cudaStream_t for each device, or is null for the
 * default streams. Devices that share a GPU may share a stream. The call's work
 * follows what these streams hold, and precedes what they are given later. */

/* Derives again all that is computed from weights and buffers. Needed after
 * writing to them, and to go on after QUIPC_ABORTED (with several ranks an
 * abort is final). Waits for the streams, and reports an index out of range. */
QUIPC_API quipc_status quipc_trainer_refresh(quipc_trainer *trainer,
                                             void *const *streams);

/* The part of quipc_trainer_refresh that is needed when only parameters were
 * written, on all their replicas. It is queued as a run is. */
QUIPC_API quipc_status quipc_trainer_refresh_parameters(quipc_trainer *trainer,
                                                        void *const *streams);

/* Queues "step", "gradients", "evaluate" or "gradients_without_dropout", or one
 * of them as "NAME:variant"; the CPU target runs it at once. `inputs` follow
 * the order of the first replicas among that variant's INPUT tensors. All ranks
 * must run the same programs in the same order. If an earlier run is found to
 * have met an index out of range, and nobody has been told, this call reports
 * that instead, and queues nothing unless there are several ranks. */
QUIPC_API quipc_status quipc_trainer_run(
    quipc_trainer *trainer, const char *program, const quipc_input *inputs,
    size_t input_count, void *const *streams, quipc_result **result);

/* Runs a program with each device's commands one after another, times them, and
 * restores all state. The timings live until the next profile or reload. */
QUIPC_API quipc_status quipc_trainer_profile(
    quipc_trainer *trainer, const char *program, const quipc_input *inputs,
    size_t input_count, void *const *streams, const quipc_timing **timings,
    size_t *timing_count);

/* Waits until all queued runs have ended, whether or not they succeeded. If an
 * abort may have left sharded weights half gathered, this fails, as reading and
 * saving do. */
QUIPC_API quipc_status quipc_trainer_wait(quipc_trainer *trainer);

/* Ends the waits between devices and ranks. Each queued step is then applied on
 * all devices, or on none with QUIPC_ABORTED as its result, as are those after
 * it. Any thread may call this at any time. */
QUIPC_API void quipc_trainer_abort(quipc_trainer *trainer);

/* Waits for that run. A result outlives later runs and its trainer. */
QUIPC_API quipc_status quipc_result_wait(quipc_result *result,
                                         quipc_metrics *metrics);
/* Waits too, and gives the value of the METRIC tensor of that name. */
QUIPC_API quipc_status quipc_result_metric(quipc_result *result,
                                           const char *name, double *value);
QUIPC_API void quipc_result_destroy(quipc_result *result);

#ifdef __cplusplus
}
#endif

#endif /* QUIPC_RUNTIME_QUIPC_H */
