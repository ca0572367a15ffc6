// Carries out the requests that have been posted on one queue pair, in order, and never waits.
//
// On a GPU a block of threads serves each queue. Compiled for a CPU, one thread does the same.
#pragma once
#include "request.h"

enum Operation { WRITE, ATOMIC, OPERATIONS };
enum Treatment { DELIVER, DROP, CORRUPT };

// `QUEUE` in queues.py has the same fields in the same order, and says what each is.
struct Queue {
    uint8_t *ring, *doorbell, *completions, *local_heap, *remote_heap;
    uint64_t depth, has_completion_ring, number, remote_key;
    uint64_t local_origin, local_bytes, remote_bytes;

    uint64_t allowance[OPERATIONS], treatment[OPERATIONS], flipped_bit[OPERATIONS];

    uint64_t posted, done, stopped_at[OPERATIONS], sent[OPERATIONS], received;
    uint64_t sent_bytes, received_bytes, sent_sum, received_sum;
    uint64_t flaw, flawed_opcode, flawed_address, flawed_bytes;
};

// What the threads of one queue share.
struct Transfer {
    Request request;
    bool is_due;
    Treatment treatment;
    const uint8_t* source;
    uint8_t* target;
    uint64_t flipped_bit;
};

// Of the bytes as they were read, and as they were written.
struct Sums {
    uint64_t sent, received;
};

struct alignas(16) Wide {
    uint64_t low, high;
};

#ifdef __CUDACC__
ENGINE void fence() { __threadfence(); }
ENGINE void meet() { __syncthreads(); }
ENGINE void add(uint32_t* to, uint32_t value) { atomicAdd(to, value); }
ENGINE void add(uint64_t* to, uint64_t value) { atomicAdd((unsigned long long*)to, value); }
#else
ENGINE void fence() {}
ENGINE void meet() {}
template <class Word> ENGINE void add(Word* to, Word value) { *to += value; }
#endif

// Mixed with the request's index, so that the same bit flipped twice does not cancel out.
ENGINE uint64_t checksum(uint64_t unit, uint64_t index) {
    const uint64_t mixed = (unit ^ unit >> 32) * (0x9e3779b97f4a7c15 + 2 * index);
    return mixed ^ mixed >> 29;
}
ENGINE uint64_t checksum(Wide unit, uint64_t index) { return checksum(unit.low + unit.high, index); }

ENGINE bool is_inside(uint64_t offset, uint64_t bytes, uint64_t heap_bytes) {
    return offset <= heap_bytes && bytes <= heap_bytes - offset;
}

ENGINE Flaw flaw_in(const Request& request, const Queue& queue) {
    if (queue.posted - queue.done > queue.depth) return RING_OVERRUN;
    if (request.index != (queue.done & 0xffff)) return WRONG_INDEX;
    if (request.queue_number != queue.number) return WRONG_QUEUE;
    if (request.flaw) return request.flaw;
    if (request.slots > queue.posted - queue.done) return WRONG_SIZE;
    if (request.kind == Kind::Nothing) return NO_FLAW;
    if (request.remote_key != queue.remote_key) return WRONG_KEY;
    if (!is_inside(request.remote_address, request.bytes, queue.remote_bytes))
        return REMOTE_OUT_OF_BOUNDS;
    const uint64_t offset = request.local_address - queue.local_origin;
    if (request.kind == Kind::Write && !is_inside(offset, request.bytes, queue.local_bytes))
        return LOCAL_OUT_OF_BOUNDS;
    return NO_FLAW;
}

// The doorbell holds the low 16 bits of the number of slots that have been posted.
ENGINE void hear_doorbell(Queue& queue) {
    queue.posted = queue.done + ((big_endian_32(queue.doorbell) - queue.done) & 0xffff);
    queue.stopped_at[WRITE] = queue.stopped_at[ATOMIC] = 0;
    fence();
}

// Takes the oldest request, unless there is none, it is flawed, or it has to wait.
ENGINE Transfer take_request(Queue& queue) {
    Transfer transfer = {};
    if (queue.done == queue.posted || queue.flaw) return transfer;
    const uint8_t* slot = queue.ring + queue.done % queue.depth * SLOT_BYTES;
    const Request request = transfer.request = decode(slot);
    if ((queue.flaw = flaw_in(request, queue))) {
        const bool is_local = queue.flaw == LOCAL_OUT_OF_BOUNDS;
        queue.flawed_opcode = request.opcode;
        queue.flawed_bytes = request.bytes;
        queue.flawed_address =
            is_local ? request.local_address - queue.local_origin : request.remote_address;
        return transfer;
    }
    if (request.kind != Kind::Nothing) {
        const bool is_atomic = request.kind == Kind::Add || request.kind == Kind::Store;
        const Operation operation = is_atomic ? ATOMIC : WRITE;
        if (queue.allowance[operation] == 0) {
            queue.stopped_at[operation] = 1;
            return transfer;
        }
        queue.allowance[operation]--;
        queue.sent[operation]++;
        queue.sent_bytes += request.bytes;
        transfer.treatment = Treatment(queue.treatment[operation]);
        transfer.flipped_bit = request.bytes ? queue.flipped_bit[operation] % (8ull * request.bytes) : 0;
        transfer.target = queue.remote_heap + request.remote_address;
        transfer.source = request.kind == Kind::Write
            ? queue.local_heap + (request.local_address - queue.local_origin)
            : slot + INLINE_DATA_AT;
    }
    transfer.is_due = true;
    return transfer;
}

// The unit that starts at this byte of the payload, as it arrives.
template <class Unit>
ENGINE Unit carry(Unit unit, uint64_t byte, const Transfer& transfer, Sums& sums) {
    sums.sent += checksum(unit, transfer.request.index);
    const uint64_t within = transfer.flipped_bit / 8 - byte;
    if (transfer.treatment == CORRUPT && within < sizeof(Unit))
        reinterpret_cast<uint8_t*>(&unit)[within] ^= 1 << transfer.flipped_bit % 8;
    sums.received += checksum(unit, transfer.request.index);
    return unit;
}

template <class Unit>
ENGINE void copy(const Transfer transfer, uint32_t thread, uint32_t threads, Sums& sums) {
    const Unit* __restrict__ source = reinterpret_cast<const Unit*>(transfer.source);
    Unit* __restrict__ target = reinterpret_cast<Unit*>(transfer.target);
    for (uint64_t at = thread; at < transfer.request.bytes / sizeof(Unit); at += threads)
        target[at] = carry(source[at], at * sizeof(Unit), transfer, sums);
}

template <class Word>
ENGINE void apply_atomic(const Transfer& transfer, Sums& sums) {
    const Word value = carry(Word(transfer.request.value), 0, transfer, sums);
    Word* target = reinterpret_cast<Word*>(transfer.target);
    if (transfer.request.kind == Kind::Add) add(target, value);
    else *static_cast<volatile Word*>(target) = value;
}

ENGINE void deliver(const Transfer& transfer, uint32_t thread, uint32_t threads, Sums& sums) {
    const Request& request = transfer.request;
    if (request.kind == Kind::Write || request.kind == Kind::InlineWrite) {
        const uint64_t ends = uint64_t(transfer.source) | uint64_t(transfer.target) | request.bytes;
        if (ends % sizeof(Wide) == 0) copy<Wide>(transfer, thread, threads, sums);
        else if (ends % 4 == 0) copy<uint32_t>(transfer, thread, threads, sums);
        else copy<uint8_t>(transfer, thread, threads, sums);
    } else if (thread == 0 && request.bytes == 4) {
        apply_atomic<uint32_t>(transfer, sums);
    } else if (thread == 0) {
        apply_atomic<uint64_t>(transfer, sums);
    }
}

// The last word of a completion has the request's index, big-endian, and an owner bit. NVSHMEM
// watches the index in a single entry. NCCL watches the owner bit, which turns with each lap of a ring.
ENGINE void complete(Queue& queue, const Request& request, bool arrived) {
    const uint64_t entry = queue.has_completion_ring ? queue.done % queue.depth : 0;
    const uint32_t owner = queue.has_completion_ring ? queue.done / queue.depth % 2 : 0;
    uint8_t* last_word = queue.completions + (entry + 1) * SLOT_BYTES - 4;
    *reinterpret_cast<volatile uint32_t*>(last_word) =
        request.index >> 8 | (request.index & 0xff) << 8 | owner << 24;
    queue.done += request.slots;
    queue.received += arrived;
    queue.received_bytes += arrived ? request.bytes : 0;
}

// `queue` and `transfer` are shared by the threads, and thread 0 alone decides.
ENGINE void serve(Queue& queue, Transfer& transfer, uint32_t thread, uint32_t threads) {
    Sums sums = {};
    if (thread == 0) hear_doorbell(queue);
    while (true) {
        if (thread == 0) transfer = take_request(queue);
        meet();
        if (!transfer.is_due) break;
        const bool arrives = transfer.request.kind != Kind::Nothing && transfer.treatment != DROP;
        if (arrives) deliver(transfer, thread, threads, sums);
        // Nobody may see a later request, or the completion, before this one.
        fence();
        meet();
        if (thread == 0) complete(queue, transfer.request, arrives);
    }
    if (sums.sent || sums.received) {
        add(&queue.sent_sum, sums.sent);
        add(&queue.received_sum, sums.received);
    }
    meet();
}
