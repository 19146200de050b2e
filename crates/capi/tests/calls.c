/* Calls every function, rightly and wrongly, on the step in step.anfora: y = x @ w from w = 0, with
 * the mean squared error and SGD at a rate of 0.5. */

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "anfora.h"

#define OK(call) assert((call) == ANFORA_OK)
#define FAILS(call, status, message) \
  assert((call) == (status) && (strstr(anfora_last_error(), (message)) || !puts(anfora_last_error())))

int main(void) {
  anfora_step *step = (anfora_step *)&step, *again;
  assert(strchr(anfora_version(), '.') && !*anfora_last_error());
  FAILS(anfora_load("absent.anfora", NULL, 0, &step), ANFORA_BAD_FILE, "absent.anfora");
  assert(!step);
  FAILS(anfora_load(NULL, NULL, 0, &step), ANFORA_BAD_ARGUMENT, "`path` is NULL");
  FAILS(anfora_load("step.anfora", NULL, 0, NULL), ANFORA_BAD_ARGUMENT, "`step` is NULL");
  FAILS(anfora_load("step.anfora", "tpu", 0, &step), ANFORA_BAD_ARGUMENT, "no device `tpu`");
  OK(anfora_load("step.anfora", NULL, 1, &step));

  const char *name;
  anfora_tensor seen;
  assert(anfora_batch_count(step) == 2 && anfora_output_count(step) == 1 && anfora_group_count(step) == 1);
  OK(anfora_batch_type(step, 0, &name, &seen));
  assert(!strcmp(name, "x") && seen.dtype == ANFORA_F32 && seen.rank == 2 && !seen.data);
  assert(seen.shape[0] == -1 && seen.shape[1] == 2);
  FAILS(anfora_batch_type(step, 2, NULL, NULL), ANFORA_BAD_ARGUMENT, "no tensor 2");
  FAILS(anfora_output(step, 0, NULL, &seen), ANFORA_BAD_ARGUMENT, "nothing has been evaluated");

  float x[] = {1, 0, 0, 1};
  const double y[] = {4, -2};
  int64_t shape[] = {2, 2};
  anfora_tensor batch[] = {{ANFORA_F32, 2, shape, x}, {ANFORA_F64, 1, shape, y}};
  double loss, rate;
  OK(anfora_train(step, batch, 2, &loss));
  assert(loss == 10);
  OK(anfora_evaluate(step, batch, 2, &loss));
  OK(anfora_output(step, 0, &name, &seen));
  assert(loss == 2.5 && !strcmp(name, "y") && seen.shape[0] == 2 && ((const float *)seen.data)[1] == -1);

  FAILS(anfora_train(NULL, batch, 2, NULL), ANFORA_BAD_ARGUMENT, "`step` is NULL");
  FAILS(anfora_train(step, NULL, 2, NULL), ANFORA_BAD_ARGUMENT, "is NULL");
  FAILS(anfora_train(step, batch, 1, NULL), ANFORA_BAD_ARGUMENT, "expected 2 arrays");
  const int64_t narrow[] = {4, 1}, negative[] = {-1, 2}, huge[] = {INT64_MAX, INT64_MAX};
  const struct { anfora_tensor x; const char *message; } wrong[] = {
      {{ANFORA_F32, 2, narrow, x}, "must be f32[n, 2]"}, {{ANFORA_F32, 2, negative, x}, "negative size"},
      {{ANFORA_F32, 2, huge, x}, "too large"},           {{ANFORA_F32, 2, NULL, x}, "the shape is NULL"},
      {{ANFORA_F32, 2, shape, NULL}, "the data is NULL"}, {{-3, 2, shape, x}, "no element type -3"},
  };
  for (size_t at = 0; at < sizeof wrong / sizeof *wrong; at++) {
    const anfora_tensor faulty[] = {wrong[at].x, batch[1]};
    FAILS(anfora_train(step, faulty, 2, NULL), ANFORA_BAD_ARGUMENT, wrong[at].message);
  }
  x[0] = NAN;
  FAILS(anfora_train(step, batch, 2, NULL), ANFORA_NON_FINITE_LOSS, "the input `x` holds NaN");
  x[0] = 1;

  FAILS(anfora_set(step, 1, "lr", 1), ANFORA_BAD_ARGUMENT, "no group 1");
  FAILS(anfora_set(step, 0, "lr", -1), ANFORA_BAD_ARGUMENT, "`lr` must be");
  FAILS(anfora_get(step, 0, "beta1", &rate), ANFORA_BAD_ARGUMENT, "no setting `beta1`");
  OK(anfora_set(step, ANFORA_ALL_GROUPS, "lr", 1));
  FAILS(anfora_save(step, "absent/next.anfora"), ANFORA_BAD_FILE, "cannot write");
  OK(anfora_save(step, "next.anfora"));
  OK(anfora_load("next.anfora", "cpu", 0, &again));
  anfora_free(step);

  OK(anfora_get(again, 0, "lr", &rate));
  OK(anfora_train(again, batch, 2, &loss));
  assert(rate == 1 && loss == 2.5 && anfora_steps(again) == 2 && anfora_examples(again) == 4);
  OK(anfora_flush(again));
  FAILS(anfora_flush(NULL), ANFORA_BAD_ARGUMENT, "`step` is NULL");
  assert(!strcmp(anfora_layout(again), "{\"classes\":[]}") && !strcmp(anfora_layout(NULL), "{}"));
  OK(anfora_predict(again, batch, 1));
  OK(anfora_output(again, 0, NULL, &seen));
  assert(((const float *)seen.data)[0] == 4);
  FAILS(anfora_save_weights(again, "model.onnx", "absent.onnx"), ANFORA_BAD_FILE, "absent.onnx");
  OK(anfora_save_weights(again, "weights.safetensors", NULL));
  anfora_free(again);
  anfora_free(NULL);
  return 0;
}
