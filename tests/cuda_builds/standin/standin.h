/* A stand-in for CUDA and NCCL. Preloaded, it lets torch's CUDA build run with no GPU.

   Device memory is host memory and kernels compute nothing. What it does keep is order: work that
   is queued behind a collective that never ends does not finish until that collective is aborted.
   The functions named standin_* are for the tests. */

#include <stdatomic.h>
#include <stdbool.h>

#define MAX_COMMUNICATORS 512

/* A place in a stream's order: the communicators whose stuck kernels come before it. */
typedef struct {
  atomic_bool behind[MAX_COMMUNICATORS];
} Place;

/* From cuda.c. */
extern Place end_of_device;
Place *end_of_stream(void *stream);
void put_behind(Place *later, const Place *earlier);
void wait_for(const Place *place);
void use_device(void);

/* From nccl.c. */
bool is_aborted(int communicator);
