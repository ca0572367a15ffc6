// Stands in for the host functions of NVSHMEM that DeepEP's V1 calls.
//
// It fills the two constant structures that NVSHMEM's and DeepEP's kernels read, so that they
// post to the soft NIC as they would to a real one under IBGDA.
#include <nvshmem_host.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include <string>

#include "port.h"

#if NVSHMEM_VENDOR_MINOR_VERSION == 4
#define FIRST_LAYOUT 1
#include <device_host/nvshmem_common.cuh>
#include <device_host_transport/nvshmem_common_ibgda.h>
#else
#define FIRST_LAYOUT 0
#include <non_abi/device/common/nvshmem_common.cuh>
#include <non_abi/device/transport/nvshmem_common_ibgda.h>
#endif

namespace {

// The world, and the ranks of one rail. Each team's barrier takes 3.5 MB at the start of the heap.
constexpr int TEAMS = 2;
constexpr size_t TEAM_BYTES = 4 << 20;

// In normal mode each rail is a world of its own, so a PE's number is not its rank.
std::vector<int> rank_of;
int my_pe;
size_t heap_bytes;
nvshmemi_team_t** teams;
bool is_initialized;

int setting(const char* name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

void make_team(int index, int start, int stride, int size) {
    // From the team's PEs to the world's, and then from the world's to the team's.
    std::vector<int> mapping(size + rank_of.size(), -1);
    for (int member = 0; member < size; member++) {
        mapping[member] = start + member * stride;
        mapping[size + mapping[member]] = member;
    }
    nvshmemi_team_t team = {};
    team.my_pe = (my_pe - start) / stride;
    team.start = start;
    team.stride = stride;
    team.size = size;
    team.team_idx = index;
    team.pe_mapping = upload(mapping);
    write(teams + index, {upload<nvshmemi_team_t>({team})});
}

void describe_queues(nvshmemi_ibgda_device_state_t& state) {
    const int pes = rank_of.size(), per_pe = setting("NVSHMEM_IBGDA_NUM_RC_PER_PE", 2);
    // As in NVSHMEM, the depth is a power of two.
    int depth = NVSHMEMI_IBGDA_MIN_QP_DEPTH;
    while (depth < std::min(setting("NVSHMEM_QP_DEPTH", 1024), NVSHMEMI_IBGDA_MAX_QP_DEPTH)) depth *= 2;
    const std::vector<QueueMemory> memory = open_queues(rank_of, per_pe, depth);
    std::vector<nvshmemi_ibgda_device_qp_t> qps(memory.size());
    std::vector<nvshmemi_ibgda_device_cq_t> cqs(memory.size());
    state.globalmem.rcs = allocate<nvshmemi_ibgda_device_qp_t>(qps.size());
    state.globalmem.cqs = allocate<nvshmemi_ibgda_device_cq_t>(cqs.size());
    for (size_t number = 0; number < memory.size(); number++) {
        const size_t at = FIRST_LAYOUT ? number : number % per_pe * pes + number / per_pe;
        auto& qp = qps[at];
        auto& cq = cqs[at];
        auto* indices = &state.globalmem.rcs[at].mvars.tx_wq;
        qp.qp_type = cq.qp_type = NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC;
        qp.qpn = cq.qpn = number;
        qp.tx_wq.nwqes = cq.ncqes = depth;
        qp.tx_wq.wqe = memory[number].ring;
        qp.tx_wq.dbrec = reinterpret_cast<__be32*>(memory[number].doorbell);
        qp.tx_wq.bf = memory[number].doorbell_register;
        qp.tx_wq.cq = state.globalmem.cqs + at;
        qp.tx_wq.prod_idx = cq.prod_idx = &indices->prod_idx;
        cq.cqe = memory[number].completions;
        cq.cons_idx = &indices->cons_idx;
        cq.resv_head = &indices->resv_head;
        cq.ready_head = &indices->ready_head;
    }
    write(state.globalmem.rcs, qps);
    write(state.globalmem.cqs, cqs);
    state.num_rc_per_pe = per_pe;
#if !FIRST_LAYOUT
    state.num_default_rc_per_pe = per_pe;
#endif
}

nvshmemi_ibgda_device_state_t transport_state() {
    nvshmemi_ibgda_device_state_t state = {};
    describe_queues(state);
    state.num_devices_initialized = state.ndcts_per_pe = state.num_qp_groups = 1;
    state.rc_map_type = NVSHMEMI_IBGDA_DEVICE_QP_MAP_TYPE_CTA;
    state.num_requests_in_batch = 32;
    state.nic_buf_on_gpumem = state.may_skip_cst = true;
    state.globalmem.qp_group_switches =
        reinterpret_cast<decltype(state.globalmem.qp_group_switches)>(allocate<uint32_t>(2));
    // One key covers a whole heap, so no write is ever split. The NIC checks the bounds.
    state.log2_cumem_granularity = 63;
    std::vector<nvshmemi_ibgda_device_key_t> keys;
    for (int rank : rank_of) keys.push_back({remote_key_of(rank), UINT64_MAX});
    state.constmem.lkeys[0].next_addr = UINT64_MAX;
    keys.resize(keys.size() + NVSHMEMI_IBGDA_MAX_CONST_RKEYS);
    memcpy(state.constmem.rkeys, keys.data(), sizeof state.constmem.rkeys);
    state.globalmem.rkeys = upload(keys) + NVSHMEMI_IBGDA_MAX_CONST_RKEYS;
    return state;
}

nvshmemi_device_host_state_t device_state() {
    // A peer whose heap is not mapped is reached through the NIC.
    std::vector<void*> mapped;
    for (int rank : rank_of) {
        const bool is_near = rank / port.ranks_per_node == port.rank / port.ranks_per_node;
        const bool is_mapped = rank == port.rank || (is_near && !setting("NVSHMEM_DISABLE_P2P", 0));
        mapped.push_back(is_mapped ? heap_of(rank) : nullptr);
    }
    nvshmemi_device_host_state_t state = {};
    state.mype = my_pe;
    state.npes = rank_of.size();
    state.node_npes = 1;
    state.heap_base = heap_of(port.rank);
    state.heap_size = port.heap_stride;
    state.peer_heap_base_p2p = upload(mapped);
    // All zero, which makes a remote address an offset into the peer's heap.
    state.peer_heap_base_remote = allocate<void*>(rank_of.size());
    // These put NVSHMEM's own barrier on the NIC too.
    state.job_connectivity = NVSHMEMI_JOB_GPU_PROXY;
    state.ibgda_is_initialized = true;
#if !FIRST_LAYOUT
    state.selected_device_transport = NVSHMEMI_DEVICE_TRANSPORT_TYPE_IBGDA;
#endif
    state.team_pool = teams = allocate<nvshmemi_team_t*>(TEAMS);
    state.psync_pool = static_cast<long*>(state.heap_base);
    state.sync_counter = upload(std::vector<long>(2 * TEAMS, 1));
    state.gpu_coll_env_params_var.barrier_dissem_kval = 2;
    state.gpu_coll_env_params_var.barrier_tg_dissem_kval = 2;
    state.nvshmemi_is_nvshmem_initialized = state.nvshmemi_is_nvshmem_bootstrapped = true;
    return state;
}

void require_version(nvshmemi_version_t built) {
    if (built.major == NVSHMEM_VENDOR_MAJOR_VERSION && built.minor == NVSHMEM_VENDOR_MINOR_VERSION) return;
    const std::string reason = "DeepEP was built with NVSHMEM " + std::to_string(built.major) + "." +
        std::to_string(built.minor) + ", and the headers that were found are those of 3." +
        std::to_string(NVSHMEM_VENDOR_MINOR_VERSION) + ". Set NVSHMEM_DIR to the one that it was built with";
    require(port.refuse(reason.c_str()));
}

}  // namespace

#if !FIRST_LAYOUT
// NVSHMEM's device library reads this to know which transport's structure is to be filled.
extern "C" {
int nvshmem_selected_device_transport = NVSHMEMI_DEVICE_TRANSPORT_TYPE_IBGDA;
}
#endif

EXPORT int nvshmemx_get_uniqueid(nvshmemx_uniqueid_t* id) {
    *id = {};
    return getrandom(id->internal, sizeof(uint64_t), 0) != sizeof(uint64_t);
}

EXPORT int nvshmemx_set_attr_uniqueid_args(int pe, int pes, const nvshmemx_uniqueid_t* id, nvshmemx_init_attr_t*) {
    uint64_t world;
    memcpy(&world, id->internal, sizeof world);
    my_pe = pe;
    rank_of.resize(port.ranks);
    require(port.find_group(world, pe, rank_of.data()));
    rank_of.resize(pes);
    return 0;
}

EXPORT int nvshmemid_hostlib_init_attr(int, int* provided, unsigned, nvshmemx_init_attr_t*,
                                       nvshmemi_version_t built, nvshmemx_device_lib_init_cb find_states) {
    require_version(built);
    void *device_address, *transport_address;
    find_states(&device_address, &transport_address);
    require(port.grow_heap(heap_bytes = TEAMS * TEAM_BYTES));
    write(static_cast<nvshmemi_ibgda_device_state_t*>(transport_address), {transport_state()});
    write(static_cast<nvshmemi_device_host_state_t*>(device_address), {device_state()});
    make_team(NVSHMEM_TEAM_WORLD, 0, 1, rank_of.size());
    is_initialized = true;
    *provided = NVSHMEM_THREAD_SERIALIZED;
    return 0;
}

EXPORT int nvshmemid_init_status() {
    return is_initialized ? NVSHMEM_STATUS_IS_INITIALIZED : NVSHMEM_STATUS_NOT_INITIALIZED;
}

EXPORT int nvshmem_team_split_strided(nvshmem_team_t, int start, int stride, int size,
                                      const nvshmem_team_config_t*, long, nvshmem_team_t* team) {
    make_team(*team = TEAMS - 1, start, stride, size);
    return 0;
}

EXPORT void* nvshmem_align(size_t alignment, size_t bytes) {
    const size_t offset = (heap_bytes + alignment - 1) / alignment * alignment;
    require(port.grow_heap(heap_bytes = offset + bytes));
    return heap_of(port.rank) + offset;
}

EXPORT int nvshmem_my_pe() { return my_pe; }
EXPORT void nvshmem_barrier_all() { require(port.barrier()); }

// A process has one buffer, whose memory goes when the process does.
EXPORT void nvshmem_free(void*) {}
EXPORT void nvshmem_team_destroy(nvshmem_team_t) {}
EXPORT void nvshmemid_hostlib_finalize(void*, void*) { is_initialized = false; }
