// Decodes one mlx5 work request, as NVSHMEM, NCCL and DeepEP write them from a GPU.
//
// A request takes one or more 64-byte slots of its queue's ring. Its fields are big-endian:
//   0  modifier << 24 | index << 8 | opcode      16  remote address      32  the operands
//   4  queue number << 8 | size in 16 bytes      24  remote key
#pragma once
#include <stdint.h>

#ifdef __CUDACC__
#define ENGINE __device__ inline
#else
#define ENGINE inline
#endif

constexpr int SLOT_BYTES = 64;

enum class Kind { Nothing, Write, InlineWrite, Add, Store };

// Why a request cannot be carried out. `Flaw` in queues.py has the same values.
enum Flaw {
    NO_FLAW,
    NOT_IMPLEMENTED,  // A real NIC would know it, so this one is not the library's fault.
    UNKNOWN_OPCODE,
    WRONG_SIZE,
    WRONG_INDEX,
    WRONG_QUEUE,
    WRONG_KEY,
    MISALIGNED,
    LOCAL_OUT_OF_BOUNDS,
    REMOTE_OUT_OF_BOUNDS,
    RING_OVERRUN,
};

struct Request {
    Kind kind;
    Flaw flaw;
    uint32_t opcode, index, queue_number, slots, remote_key, bytes;
    uint64_t remote_address;
    uint64_t local_address;  // of a write
    uint64_t value;          // of an atomic
};

constexpr int INLINE_DATA_AT = 36;

ENGINE uint32_t big_endian_32(const uint8_t* at) {
    const uint32_t word = *reinterpret_cast<const volatile uint32_t*>(at);
    return word << 24 | (word & 0xff00) << 8 | (word >> 8 & 0xff00) | word >> 24;
}

ENGINE uint64_t big_endian(const uint8_t* at, uint32_t bytes) {
    const uint64_t first = big_endian_32(at);
    return bytes == 4 ? first : first << 32 | big_endian_32(at + 4);
}

ENGINE Flaw decode_write(const uint8_t* slot, uint32_t size_bytes, Request& request) {
    constexpr uint32_t IS_INLINE = 1u << 31, ONE_BUFFER_BYTES = 48;
    const uint32_t length = big_endian_32(slot + 32);
    request.bytes = length & ~IS_INLINE;
    if (length & IS_INLINE) {
        request.kind = Kind::InlineWrite;
        if (INLINE_DATA_AT + request.bytes > size_bytes) return WRONG_SIZE;
        return request.slots > 1 ? NOT_IMPLEMENTED : NO_FLAW;
    }
    request.kind = Kind::Write;
    request.local_address = big_endian(slot + 40, 8);
    if (size_bytes < ONE_BUFFER_BYTES) return WRONG_SIZE;
    return size_bytes > ONE_BUFFER_BYTES ? NOT_IMPLEMENTED : NO_FLAW;
}

// The masked atomics carry their width in the modifier. Only their plain uses are implemented:
// an add over the whole word, and a swap that compares nothing.
ENGINE Flaw decode_atomic(const uint8_t* slot, uint32_t size_bytes, Request& request) {
    constexpr uint32_t ADD = 0x12, MASKED_SWAP = 0x14, FOUR_BYTES = 8, EIGHT_BYTES = 9;
    const uint32_t modifier = big_endian_32(slot) >> 24;
    const bool is_masked = request.opcode != ADD, is_swap = request.opcode == MASKED_SWAP;
    if (is_masked && modifier != FOUR_BYTES && modifier != EIGHT_BYTES) return NOT_IMPLEMENTED;
    const uint32_t bytes = request.bytes = is_masked && modifier == FOUR_BYTES ? 4 : 8;
    const auto operand = [&](int number) { return big_endian(slot + 32 + number * bytes, bytes); };
    request.kind = is_swap ? Kind::Store : Kind::Add;
    request.value = operand(0);
    if (size_bytes != (is_swap && bytes == 8 ? 80 : 64)) return WRONG_SIZE;
    if (request.remote_address % bytes) return MISALIGNED;
    const uint64_t every_bit = ~0ull >> (64 - 8 * bytes);
    if (is_swap) return operand(2) == every_bit && operand(3) == 0 ? NO_FLAW : NOT_IMPLEMENTED;
    return is_masked && operand(1) != 0 ? NOT_IMPLEMENTED : NO_FLAW;
}

ENGINE Request decode(const uint8_t* slot) {
    const uint32_t first = big_endian_32(slot), second = big_endian_32(slot + 4);
    const uint32_t size_bytes = (second & 0x3f) * 16;
    Request request = {};
    request.opcode = first & 0xff;
    request.index = first >> 8 & 0xffff;
    request.queue_number = second >> 8;
    request.slots = (size_bytes + SLOT_BYTES - 1) / SLOT_BYTES;
    request.remote_address = big_endian(slot + 16, 8);
    request.remote_key = big_endian_32(slot + 24);
    switch (request.opcode) {
        case 0x00:
            request.flaw = size_bytes ? NO_FLAW : WRONG_SIZE;
            break;
        case 0x08:
            request.flaw = decode_write(slot, size_bytes, request);
            break;
        case 0x12: case 0x14: case 0x15:
            request.flaw = decode_atomic(slot, size_bytes, request);
            break;
        // Sends, a write with an immediate, waits, a read, compare-and-swap, a dump.
        case 0x01: case 0x09: case 0x0a: case 0x0b: case 0x0f: case 0x10: case 0x11: case 0x23:
            request.flaw = NOT_IMPLEMENTED;
            break;
        default:
            request.flaw = UNKNOWN_OPCODE;
    }
    return request;
}
