/* NCCL, for one rank whose peers are imagined. It follows NCCL's init.cc, enqueue.cc and group.cc.

   A call on a non-blocking communicator returns ncclInProgress, and ncclCommGetAsyncError tells
   how it ended. A kernel whose peer is gone spins until ncclCommAbort, even once NCCL has reported
   the error. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "standin.h"

enum { SUCCESS = 0, CUDA_ERROR = 1, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
enum { UINT8 = 1, INT32 = 2, INT64 = 4, FLOAT32 = 7, FLOAT64 = 8 };
enum { SUM = 0 };
enum { MAX_PEERS = 2, MAX_MESSAGE_BYTES = 64 };

typedef struct {
  char bytes[128];
} UniqueId;

/* How every version of ncclConfig_t begins. */
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking;
} Config;

/* What becomes of a call. The tests' Fate has the same fields. */
typedef struct {
  double seconds; /* How long it is in progress on the host. */
  int result;     /* How it then ends. */
  int stuck;      /* Whether its kernel never ends. */
  int error;      /* What NCCL reports a moment after the kernel has started. */
} Fate;

typedef struct {
  int ranks;
  bool blocking;
  _Atomic double ready_at, error_at;
  atomic_int result, error;
  atomic_bool aborted;
  Place last_kernel;
  /* An imagined peer sends back what it was last sent. */
  char last_sent[MAX_PEERS][MAX_MESSAGE_BYTES];
} Communicator;

static Communicator communicators[MAX_COMMUNICATORS];
static atomic_int made, aborted, faults;
static const Fate HEALTHY = {.seconds = 0.001};
static _Atomic(const Fate *) next_init, next_collective;
static char last_error[256];

static _Thread_local int group_depth;
static _Thread_local Communicator *grouped;
static _Thread_local Fate grouped_fate;

/* The caller keeps `fate` alive. It applies to one call. */
void standin_next_init(const Fate *fate) { next_init = fate; }
void standin_next_collective(const Fate *fate) { next_collective = fate; }
void standin_set_last_error(const char *text) { snprintf(last_error, sizeof last_error, "%s", text); }
/* How many calls have met a fate that a test chose. */
int standin_faults(void) { return faults; }
int standin_open_communicators(void) { return made - aborted; }

bool is_aborted(int communicator) { return communicators[communicator].aborted; }

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static Fate take(_Atomic(const Fate *) *next) {
  const Fate *fate = atomic_exchange(next, NULL);
  if (!fate) return HEALTHY;
  Fate taken = *fate;
  faults++;
  return taken;
}

static int state(const Communicator *comm) {
  if (now() < comm->ready_at) return IN_PROGRESS;
  if (comm->result != SUCCESS) return comm->result;
  return now() < comm->error_at ? SUCCESS : comm->error;
}

static int begin(Communicator *comm, Fate fate) {
  comm->ready_at = now() + fate.seconds;
  comm->error_at = comm->ready_at + 0.02;
  comm->result = fate.result;
  comm->error = fate.error;
  if (!comm->blocking) return IN_PROGRESS;
  while (state(comm) == IN_PROGRESS && !comm->aborted) usleep(1000);
  return comm->aborted ? REMOTE_ERROR : comm->result;
}

const char *ncclGetLastError(void) { return last_error; }

int ncclGetUniqueId(UniqueId *id) {
  memset(id, 1, sizeof *id);
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **comm, int ranks, UniqueId id, int rank, Config *config) {
  int index = made++;
  if (index >= MAX_COMMUNICATORS) {
    fputs("The stand-in has no communicators left; raise MAX_COMMUNICATORS.\n", stderr);
    abort();
  }
  use_device();
  *comm = &communicators[index];
  (*comm)->ranks = ranks;
  (*comm)->blocking = config->blocking != 0;
  return begin(*comm, take(&next_init));
}

int ncclCommGetAsyncError(Communicator *comm, int *result) {
  if (!comm || comm->aborted) return INVALID_ARGUMENT; /* An abort frees it. */
  *result = state(comm);
  /* torch asks in a loop that would take a whole core from the other tests. */
  if (*result == IN_PROGRESS) usleep(200);
  return SUCCESS;
}

/* It releases this communicator's kernels and waits for them, on a non-blocking one too. */
int ncclCommAbort(Communicator *comm) {
  if (!comm) return SUCCESS;
  if (atomic_exchange(&comm->aborted, true)) return INVALID_ARGUMENT;
  wait_for(&comm->last_kernel);
  aborted++;
  return SUCCESS;
}

int ncclGroupStart(void) {
  group_depth++;
  return SUCCESS;
}

int ncclGroupEnd(void) {
  if (--group_depth > 0 || !grouped) return SUCCESS;
  Communicator *comm = grouped;
  grouped = NULL;
  return begin(comm, grouped_fate);
}

/* Every imagined peer has the same numbers as this rank. */
static void add_peers(const void *from, void *to, size_t count, int type, int ranks) {
#define MULTIPLY(T) \
  for (size_t i = 0; i < count; i++) ((T *)to)[i] = ((const T *)from)[i] * ranks
  if (type == UINT8) MULTIPLY(uint8_t);
  if (type == INT32) MULTIPLY(int32_t);
  if (type == INT64) MULTIPLY(int64_t);
  if (type == FLOAT32) MULTIPLY(float);
  if (type == FLOAT64) MULTIPLY(double);
}

/* Queues a kernel. The calls of one group share their fate. */
static int launch(Communicator *comm, void *stream) {
  if (!comm || comm->aborted) return INVALID_ARGUMENT;
  int before = state(comm);
  if (before == IN_PROGRESS) return INVALID_ARGUMENT;
  if (before != SUCCESS) return before;
  use_device();
  if (!grouped) grouped_fate = take(&next_collective);
  if (grouped_fate.stuck) {
    end_of_stream(stream)->behind[comm - communicators] = true;
    end_of_device.behind[comm - communicators] = true;
  }
  put_behind(&comm->last_kernel, end_of_stream(stream));
  ncclGroupStart();
  grouped = comm;
  return ncclGroupEnd();
}

static bool delivers(int result) {
  bool was_launched = result == SUCCESS || result == IN_PROGRESS;
  return was_launched && !grouped_fate.stuck && grouped_fate.result == SUCCESS;
}

static size_t bytes_of(size_t count, int type) {
  return count * (type == UINT8 ? 1 : type == INT32 || type == FLOAT32 ? 4 : 8);
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation,
                  Communicator *comm, void *stream) {
  int result = launch(comm, stream);
  if (delivers(result)) add_peers(from, to, count, type, operation == SUM ? comm->ranks : 1);
  return result;
}

int ncclAllGather(const void *from, char *to, size_t count, int type, Communicator *comm,
                  void *stream) {
  int result = launch(comm, stream);
  size_t size = bytes_of(count, type);
  for (int rank = 0; delivers(result) && rank < comm->ranks; rank++) {
    memcpy(to + rank * size, from, size);
  }
  return result;
}

int ncclSend(const void *from, size_t count, int type, int peer, Communicator *comm, void *stream) {
  if (peer >= MAX_PEERS || bytes_of(count, type) > MAX_MESSAGE_BYTES) return INVALID_ARGUMENT;
  int result = launch(comm, stream);
  if (delivers(result)) memcpy(comm->last_sent[peer], from, bytes_of(count, type));
  return result;
}

int ncclRecv(void *to, size_t count, int type, int peer, Communicator *comm, void *stream) {
  if (peer >= MAX_PEERS || bytes_of(count, type) > MAX_MESSAGE_BYTES) return INVALID_ARGUMENT;
  int result = launch(comm, stream);
  if (delivers(result)) memcpy(to, comm->last_sent[peer], bytes_of(count, type));
  return result;
}
