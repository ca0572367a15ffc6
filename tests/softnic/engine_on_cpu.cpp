// The engine that the GPU runs, with one thread in place of a block.
#include "engine.h"

extern "C" void serve_queues(Queue* queues, int64_t count) {
    Transfer transfer;
    for (int64_t index = 0; index < count; index++) serve(queues[index], transfer, 0, 1);
}

extern "C" int64_t queue_bytes() { return sizeof(Queue); }
