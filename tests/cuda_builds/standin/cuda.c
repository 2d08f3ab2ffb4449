/* The CUDA runtime and driver, with two devices. Handles are plain pointers, so that one library
   serves CUDA 12 and 13 without their headers. */

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_READY = 600 };
enum { DEVICE_TO_HOST = 2 };
#define DEVICES 2
#define MEMORY ((size_t)1 << 30)

/* As in CUDA, a new thread starts on device 0. */
static _Thread_local int current_device;
static atomic_bool has_context[DEVICES];

/* CUDA makes a context on a thread's current device at the first call that needs one. */
void use_device(void) { has_context[current_device] = true; }

static int succeed_on_device(void) {
  use_device();
  return SUCCESS;
}

int standin_has_context(int device) { return has_context[device]; }

/* Order */

static Place default_streams[DEVICES];
/* Behind every kernel that has ever been stuck. */
Place end_of_device;

Place *end_of_stream(void *stream) {
  /* The handles 0, 1 and 2 all name a default stream. */
  return (size_t)stream <= 2 ? &default_streams[current_device] : stream;
}

void put_behind(Place *later, const Place *earlier) {
  for (int i = 0; i < MAX_COMMUNICATORS; i++)
    if (earlier->behind[i]) later->behind[i] = true;
}

static int query(const Place *place) {
  use_device();
  for (int i = 0; i < MAX_COMMUNICATORS; i++)
    if (place->behind[i] && !is_aborted(i)) return NOT_READY;
  return SUCCESS;
}

void wait_for(const Place *place) {
  /* What is queued after the wait has begun does not hold it up. */
  Place now = {0};
  put_behind(&now, place);
  while (query(&now) == NOT_READY) usleep(1000);
}

static int synchronize(const Place *place) {
  wait_for(place);
  return SUCCESS;
}

static int create(Place **place) {
  *place = calloc(1, sizeof(Place));
  return succeed_on_device();
}

int cudaStreamCreateWithPriority(Place **stream) { return create(stream); }
int cudaStreamQuery(void *stream) { return query(end_of_stream(stream)); }
int cudaStreamSynchronize(void *stream) { return synchronize(end_of_stream(stream)); }
int cudaDeviceSynchronize(void) { return synchronize(&end_of_device); }
int cudaEventCreateWithFlags(Place **event) { return create(event); }
int cudaEventQuery(Place *event) { return query(event); }
int cudaEventSynchronize(Place *event) { return synchronize(event); }

int cudaEventDestroy(Place *event) {
  free(event);
  return succeed_on_device();
}

int cudaEventRecord(Place *event, void *stream) {
  for (int i = 0; i < MAX_COMMUNICATORS; i++)
    event->behind[i] = (bool)end_of_stream(stream)->behind[i];
  return succeed_on_device();
}

int cudaEventRecordWithFlags(Place *event, void *stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(void *stream, Place *event) {
  put_behind(end_of_stream(stream), event);
  return succeed_on_device();
}

/* Memory */

int cudaMalloc(void **memory, size_t size) {
  use_device();
  if (size > MEMORY || posix_memalign(memory, 512, size)) return OUT_OF_MEMORY;
  memset(*memory, 0, size);
  return SUCCESS;
}

/* Freeing waits for the whole device, so a stuck kernel holds it up. */
int cudaFree(void *memory) {
  wait_for(&end_of_device);
  free(memory);
  return SUCCESS;
}

int cudaHostAlloc(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFreeHost(void *memory) { return cudaFree(memory); }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction, void *stream) {
  /* So it is for pageable memory. A copy to pinned memory would return at once. */
  if (direction == DEVICE_TO_HOST) wait_for(end_of_stream(stream));
  memmove(to, from, size);
  return succeed_on_device();
}

int cudaMemsetAsync(void *memory, int value, size_t size) {
  memset(memory, value, size);
  return succeed_on_device();
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = MEMORY;
  return succeed_on_device();
}

/* Devices */

static int answer(int *to, int value) {
  *to = value;
  return SUCCESS;
}

int cudaGetDeviceCount(int *count) { return answer(count, DEVICES); }
int cudaGetDevice(int *device) { return answer(device, current_device); }
int cudaDriverGetVersion(int *version) { return answer(version, 13000); }

/* Since CUDA 12 this call alone makes a context. */
int cudaSetDevice(int device) {
  if (device < 0 || device >= DEVICES) return INVALID_DEVICE;
  current_device = device;
  return succeed_on_device();
}

int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) {
  *flags = 0;
  return answer(active, has_context[device]);
}

/* Fills in what torch needs of a cudaDeviceProp. The fields are given by their offsets. */
static int describe(char *properties, size_t size, int major, int processors) {
  memset(properties, 0, size);
  strcpy(properties, "Stand-in");
  *(size_t *)(properties + 288) = MEMORY;
  *(int *)(properties + 308) = 32;   /* warpSize */
  *(int *)(properties + 320) = 1024; /* maxThreadsPerBlock */
  *(int *)(properties + major) = 9;
  *(int *)(properties + processors) = 1;
  return SUCCESS;
}

/* The first is CUDA 12's and the second is CUDA 13's. */
int cudaGetDeviceProperties_v2(char *properties) { return describe(properties, 1032, 360, 388); }
int cudaGetDeviceProperties(char *properties) { return describe(properties, 1008, 360, 384); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  use_device();
  *least = 0;
  return answer(greatest, -5);
}

/* Kernels compute nothing, no graph is ever being captured, and no error is left over. */

int cudaLaunchKernel(void) { return succeed_on_device(); }
int cudaLaunchKernelExC(void) { return succeed_on_device(); }
int cudaStreamIsCapturing(void *stream, int *status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return answer(status, 0); }
int cudaThreadExchangeStreamCaptureMode(void) { return SUCCESS; }
int cudaGetLastError(void) { return SUCCESS; }
int cudaPeekAtLastError(void) { return SUCCESS; }
