// Stands in for the host functions of NCCL that DeepEP's V2 calls.
//
// It describes the soft NIC as a GDAKI device. NCCL's own device code, which is compiled into
// DeepEP's kernels, then posts to it as it would to a real one.
#include <nccl.h>
#include <nccl_device.h>
#include <nccl_device/gin/gdaki/doca_gpunetio/common/doca_gpunetio_verbs_dev.h>
#include <nccl_device/gin/gdaki/gin_gdaki_device_host_common.h>

#include "port.h"

#define FIRST_LAYOUT (NCCL_MINOR == 30)

namespace {

// The heap starts with the signals, and the one window follows them.
constexpr size_t WINDOW_AT = 2 << 20;

// One for each peer.
__be32* remote_keys;

int local_rank() { return port.rank % port.ranks_per_node; }

char* window_of(int local) { return heap_of(port.rank - local_rank() + local) + WINDOW_AT; }

doca_gpu_dev_verbs_qp describe_queue(const QueueMemory& memory, uint32_t number, int depth) {
    doca_gpu_dev_verbs_qp qp = {};
    qp.sq_num = number;
    qp.sq_num_shift8 = number << 8;
    qp.sq_num_shift8_be = htobe32(number << 8);
    qp.sq_num_shift8_be_1ds = htobe32(number << 8 | 1);
    qp.sq_num_shift8_be_2ds = htobe32(number << 8 | 2);
    qp.sq_num_shift8_be_3ds = htobe32(number << 8 | 3);
    qp.sq_num_shift8_be_4ds = htobe32(number << 8 | 4);
    qp.sq_num_shift8_be_5ds = htobe32(number << 8 | 5);
    qp.sq_wqe_num = qp.cq_sq.cqe_num = depth;
    qp.sq_wqe_mask = qp.cq_sq.cqe_mask = depth - 1;
    qp.sq_wqe_daddr = memory.ring;
    qp.sq_dbrec = reinterpret_cast<__be32*>(memory.doorbell);
    qp.sq_db = reinterpret_cast<uint64_t*>(memory.doorbell_register);
    qp.cq_sq.cqe_daddr = memory.completions;
    qp.cq_sq.cqe_size = 64;
    qp.nic_handler = DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB;
    return qp;
}

// A context has one queue pair to each peer, and signals of its own.
ncclGinGdakiGPUContext* make_contexts(const ncclDevCommRequirements_t& wanted, const std::vector<int>& peers) {
    const int count = wanted.ginContextCount, depth = wanted.ginQueueDepth;
    const std::vector<QueueMemory> memory = open_queues(peers, count, depth);
    std::vector<doca_gpu_dev_verbs_qp> qps;
    for (int context = 0; context < count; context++)
        for (size_t number = context; number < memory.size(); number += count)
            qps.push_back(describe_queue(memory[number], number, depth));
    doca_gpu_dev_verbs_qp* uploaded = upload(qps);
    uint64_t *issued = allocate<uint64_t>(qps.size()), *visible = allocate<uint64_t>(qps.size());
    uint64_t* signals = reinterpret_cast<uint64_t*>(heap_of(port.rank));
    std::vector<ncclGinGdakiGPUContext> contexts(count);
    for (int context = 0; context < count; context++) {
        const unsigned first_qp = context * peers.size(), first_signal = context * wanted.ginSignalCount;
        contexts[context].gdqp = uploaded + first_qp;
        contexts[context].last_issued_get = issued + first_qp;
        contexts[context].last_visible_get = visible + first_qp;
        contexts[context].signals_table = {signals + first_signal, remote_keys, 0, first_signal};
    }
    return upload(contexts);
}

void describe_network(const ncclDevCommRequirements_t& wanted, ncclDevComm_t& comm) {
    // In hybrid mode a rank is connected to its own rail alone.
    const bool is_railed = wanted.ginConnectionType == NCCL_GIN_CONNECTION_RAIL;
    const int stride = is_railed ? port.ranks_per_node : 1;
    const size_t signals = size_t(wanted.ginContextCount) * wanted.ginSignalCount;
    if (signals == 0) require(port.refuse("DeepEP asks for no network: leave EP_DISABLE_GIN out"));
    if (signals * sizeof(uint64_t) > WINDOW_AT) require(port.refuse("DeepEP asks for too many queue pairs"));
    std::vector<int> peers;
    std::vector<__be32> keys;
    for (int rank = port.rank % stride; rank < port.ranks; rank += stride) {
        peers.push_back(rank);
        keys.push_back(remote_key_of(rank));
    }
    remote_keys = upload(keys);
    comm.ginConnectionCount = 1;
    comm.ginNetDeviceTypes[0] = NCCL_NET_DEVICE_GIN_GDAKI;
    comm.ginHandles[0] = make_contexts(wanted, peers);
    comm.ginContextCount = wanted.ginContextCount;
    comm.ginSignalCount = wanted.ginSignalCount;
    comm.ginSignalShadows = allocate<uint64_t>(signals);
    comm.ginStrongLegacySignals = true;
#if FIRST_LAYOUT
    comm.ginConnectionsRailed = comm.ginContextsRailed = is_railed;
#else
    comm.ginConnectionStride = comm.ginContextStride = stride;
    comm.ginConnectionStride_rcp32 = nccl::utility::idivRcp32(stride);
#endif
}

}  // namespace

EXPORT ncclResult_t ncclCommQueryProperties(ncclComm_t, ncclCommProperties_t* properties) {
    if (properties->version / 100 != NCCL_VERSION_CODE / 100)
        require(port.refuse("DeepEP was built with another NCCL than the one whose headers were "
                            "found. Set EP_NCCL_ROOT_DIR to the one that it was built with"));
    properties->ginType = properties->railedGinType = NCCL_GIN_TYPE_GDAKI;
#if !FIRST_LAYOUT
    properties->devCommRuntimeVersionSize = sizeof(ncclDevComm_t);
#endif
    return ncclSuccess;
}

EXPORT ncclResult_t ncclDevCommCreate(ncclComm_t, const ncclDevCommRequirements_t* wanted, ncclDevComm_t* comm) {
    *comm = {};
    comm->rank = port.rank;
    comm->nRanks = port.ranks;
    comm->nRanks_rcp32 = nccl::utility::idivRcp32(port.ranks);
    comm->lsaRank = local_rank();
    comm->lsaSize = port.ranks_per_node;
    comm->lsaSize_rcp32 = nccl::utility::idivRcp32(port.ranks_per_node);
    describe_network(*wanted, *comm);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclMemAlloc(void** address, size_t bytes) {
    require(port.grow_heap(WINDOW_AT + bytes));
    *address = window_of(local_rank());
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommWindowRegister(ncclComm_t, void* address, size_t, ncclWindow_t* registered, int) {
    if (address != window_of(local_rank())) require(port.refuse("only a window in GPU memory is supported"));
    ncclWindow_vidmem window = {};
    window.lsaFlatBase = window_of(0);
    window.lsaRank = local_rank();
    window.worldRank = port.rank;
    window.stride4G = port.heap_stride >> 32;
    window.ginOffset4K = WINDOW_AT >> 12;
    window.numSegments = 1;
    ncclGinWindow_t keys = upload<ncclGinGdakiMemHandle>({{remote_keys, 0}});
#if FIRST_LAYOUT
    window.ginWins[0] = keys;
#else
    window.ginWinsDefaultBackend[0] = keys;
#endif
    *registered = upload<ncclWindow_vidmem>({window});
    require(port.barrier());
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t, size_t offset, int local, void** address) {
    *address = window_of(local) + offset;
    return ncclSuccess;
}

EXPORT ncclTeam_t ncclTeamWorld(ncclComm_t) { return {int(port.ranks), int(port.rank), 1}; }
EXPORT ncclTeam_t ncclTeamLsa(ncclComm_t) { return {int(port.ranks_per_node), local_rank(), 1}; }

EXPORT ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    *id = {};
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* comm, int, ncclUniqueId, int) {
    *comm = reinterpret_cast<ncclComm_t>(&port);
    return ncclSuccess;
}

EXPORT const char* ncclGetLastError(ncclComm_t) { return ""; }

// A process has one buffer, whose memory goes when the process does.
EXPORT ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t) { return ncclSuccess; }
EXPORT ncclResult_t ncclDevCommDestroy(ncclComm_t, const ncclDevComm_t*) { return ncclSuccess; }
EXPORT ncclResult_t ncclMemFree(void*) { return ncclSuccess; }
EXPORT ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
