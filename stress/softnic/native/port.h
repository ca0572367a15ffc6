// What a stand-in for a host library asks of its rank's port. port.py is the other side.
//
// A stand-in only describes the soft NIC in the structures that the library's kernels read.
#pragma once
#include <endian.h>
#include <stdint.h>

#include <stdexcept>
#include <vector>

#define EXPORT extern "C"

// Where one queue pair lies in the rank's GPU memory.
struct QueueMemory {
    uint8_t *ring, *doorbell, *doorbell_register, *completions;
};

// Each call returns false if it failed. Those that say so wait for every rank of the run.
struct Port {
    int64_t rank, ranks, ranks_per_node;
    // Rank r's heap starts at heaps + r * heap_stride. Only the heaps of this node are mapped.
    char* heaps;
    int64_t heap_stride;

    // Zeroed GPU memory outside the heap.
    bool (*allocate)(size_t bytes, void** address);
    bool (*write)(void* address, const void* source, size_t bytes);
    // With every rank: makes the heap this large. What is new is zeroed.
    bool (*grow_heap)(size_t bytes);
    // With every rank: the ranks that give the same `group`, in the order of their `index`.
    bool (*find_group)(uint64_t group, int index, int* ranks);
    // With every rank: queue pair `id` to `peers[p]` is `queues[p * per_peer + id]`, and has that number.
    bool (*open_queues)(const int* peers, int num_peers, int per_peer, int depth, QueueMemory* queues);
    // With every rank.
    bool (*barrier)();
    bool (*refuse)(const char* reason);
};

static Port port;

EXPORT void epstress_attach(const Port* given) { port = *given; }

// DeepEP ignores NVSHMEM's return codes, so a failure is thrown. The port knows the cause.
inline void require(bool succeeded) {
    if (!succeeded) throw std::runtime_error("the soft NIC cannot be used");
}

inline char* heap_of(int rank) { return port.heaps + rank * port.heap_stride; }

inline uint32_t remote_key_of(int rank) { return htobe32(rank + 1); }

template <class T>
T* allocate(size_t count) {
    void* address;
    require(port.allocate(count * sizeof(T), &address));
    return static_cast<T*>(address);
}

template <class T>
T* write(T* address, const std::vector<T>& values) {
    require(port.write(address, values.data(), values.size() * sizeof(T)));
    return address;
}

template <class T>
T* upload(const std::vector<T>& values) {
    return write(allocate<T>(values.size()), values);
}

inline std::vector<QueueMemory> open_queues(const std::vector<int>& peers, int per_peer, int depth) {
    std::vector<QueueMemory> queues(peers.size() * per_peer);
    require(port.open_queues(peers.data(), peers.size(), per_peer, depth, queues.data()));
    return queues;
}
