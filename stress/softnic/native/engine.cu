// One pass of the NIC: a block serves each queue pair. The queues' records are in host memory.
#include "engine.h"

ENGINE void copy_record(Queue& to, const Queue& from) {
    if (threadIdx.x < sizeof(Queue) / sizeof(uint64_t))
        reinterpret_cast<uint64_t*>(&to)[threadIdx.x] =
            reinterpret_cast<const uint64_t*>(&from)[threadIdx.x];
}

extern "C" __global__ void serve_queues(Queue* queues) {
    __shared__ Queue queue;
    __shared__ Transfer transfer;
    copy_record(queue, queues[blockIdx.x]);
    meet();
    serve(queue, transfer, threadIdx.x, blockDim.x);
    copy_record(queues[blockIdx.x], queue);
}
