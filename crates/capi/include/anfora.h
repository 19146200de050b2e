/* Anfora from C: load a saved training step, train, evaluate and save. Link with -lanfora_c.
 *
 * Every function that can fail gives a status, and anfora_last_error() then says why. A failed call
 * changes no weight and no file. Use a step from one thread at a time; steps are independent. */

#ifndef ANFORA_H
#define ANFORA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add values to both lists. */
typedef int32_t anfora_status;
enum {
  ANFORA_OK = 0,
  ANFORA_BAD_ARGUMENT = 1,    /* also an index or a label that is out of range */
  ANFORA_BAD_FILE = 2,        /* it cannot be read or written, or is damaged */
  ANFORA_NON_FINITE_LOSS = 3, /* or gradient: the step was not taken, and the message names the operator */
  ANFORA_DEVICE_FAILED = 4,   /* also too little memory */
  ANFORA_INTERNAL_ERROR = 5   /* a fault in Anfora: the step can now only be freed */
};

typedef int32_t anfora_dtype;
enum {
  ANFORA_BOOL = 0, /* one byte */
  ANFORA_I32 = 1,
  ANFORA_I64 = 2,
  ANFORA_F16 = 3,
  ANFORA_BF16 = 4,
  ANFORA_F32 = 5,
  ANFORA_F64 = 6
};

/* A row-major array. Anfora copies those that it is given, and converts their element type unless
 * that would change an integer's value. */
typedef struct {
  anfora_dtype dtype;
  size_t rank;
  const int64_t *shape;
  const void *data;
} anfora_tensor;

typedef struct anfora_step anfora_step;

const char *anfora_version(void);

/* The message of this thread's last failure. It lasts until the next one. */
const char *anfora_last_error(void);

/* Reads an .anfora file or a checkpoint. `device` is "cpu", "cuda" or "cuda:N", or NULL for the CPU.
 * `threads` is 0 for all; results do not depend on it. After a failure, *step is NULL. */
anfora_status anfora_load(const char *path, const char *device, size_t threads, anfora_step **step);

/* Takes NULL too. */
void anfora_free(anfora_step *step);

/* How many tensors a batch has: the model's inputs, and then the target if the loss has one. */
size_t anfora_batch_count(const anfora_step *step);

/* The name and the type of one of them, valid while the step lives. A free size is -1, and `data` is
 * NULL. `name` and `type` may each be NULL. */
anfora_status anfora_batch_type(const anfora_step *step, size_t index, const char **name, anfora_tensor *type);

/* A JSON object on how `anfora train` read the model's data, with its "features" and "classes" in
 * order, or "{}". It is valid while the step lives. */
const char *anfora_layout(const anfora_step *step);

/* Takes one step, and gives the loss before it. Each new shape of batch is compiled for once. `loss`
 * may be NULL, here and below. */
anfora_status anfora_train(anfora_step *step, const anfora_tensor *batch, size_t count, double *loss);

/* With accumulation, makes an update from the steps since the last one. Call it when training ends. */
anfora_status anfora_flush(anfora_step *step);

/* The loss and the model's outputs for a batch. Dropout is off, and nothing changes. */
anfora_status anfora_evaluate(anfora_step *step, const anfora_tensor *batch, size_t count, double *loss);

/* The model's outputs for any number of rows, with no target. Dropout is off, and nothing changes. */
anfora_status anfora_predict(anfora_step *step, const anfora_tensor *inputs, size_t count);

size_t anfora_output_count(const anfora_step *step);

/* An output of the last successful anfora_evaluate or anfora_predict, valid until the next. `name`
 * and `output` may each be NULL. */
anfora_status anfora_output(const anfora_step *step, size_t index, const char **name, anfora_tensor *output);

/* A step from PyTorch has an optimizer for each group of parameters, and any other has one. */
enum { ANFORA_ALL_GROUPS = -1 };
size_t anfora_group_count(const anfora_step *step);

/* Reads or changes a hyperparameter of a group's optimizer, such as "lr". Nothing is compiled again. */
anfora_status anfora_get(const anfora_step *step, int32_t group, const char *setting, double *value);
anfora_status anfora_set(anfora_step *step, int32_t group, const char *setting, double value);

/* How many steps have been taken, with those before the file was written, and how many rows they
 * took since the step was exported. */
uint64_t anfora_steps(const anfora_step *step);
uint64_t anfora_examples(const anfora_step *step);

/* Writes an .anfora file from which training goes on to the same bits. An older file stays until the
 * new one is whole and on the disk. */
anfora_status anfora_save(const anfora_step *step, const char *path);

/* Writes the weights under their own names: to a .safetensors file if `original` is NULL, and
 * otherwise into a copy of the ONNX model `original`, from which the step was made. */
anfora_status anfora_save_weights(const anfora_step *step, const char *path, const char *original);

#ifdef __cplusplus
}
#endif

#endif
