// The PTX interpreter.
//
//   binary.c      the PTX inside a fat binary         arithmetic.c  integers and floats
//   module.c      its tokens, and its declarations    convert.c     comparisons and conversions
//   parse.c       a kernel's statements               video.c       packed integers
//   decode.c      an opcode's handler and modifiers   warp.c        shuffles and votes
//   counters.c    what --counters prints              wmma.c        the wmma API's instructions
//
// running.h lists the files that deal with memory, synchronization and scheduling.
//
// An instruction works on all 32 lanes of a warp at once. Every operand is a register with 64 bits
// a lane: immediates and %tid are registers too, and a predicate is 0 or 1. Bits above a value's
// type are unspecified, so it is the reader that truncates or extends.
#pragma once

#include "kernel.h"

#define ALL_LANES 0xffffffffU
#define FOR_LANES(lane, mask) \
    for (uint32_t rest = (mask), lane; rest && ((lane) = __builtin_ctz(rest), 1); rest &= rest - 1)

// Generic addresses of the other spaces. Only shared memory also has addresses of its own.
#define SHARED_WINDOW (0x10ULL << 48)
#define LOCAL_WINDOW (0x11ULL << 48)
#define PARAMETER_WINDOW (0x12ULL << 48)
enum { SHARED_BASE = 1024, MAX_WARPS = 32, MAX_OPERANDS = 8 };

typedef uint64_t Lanes[32] __attribute__((aligned(64)));

// ---------------------------------------------------------------------------------------------
// Instructions

// `kind` is b, u, s, f (any float) or p. A packed type holds two elements of `bits` each.
typedef struct {
    const char* name;
    char kind;
    uint8_t bits;
    bool packed, is_bf16;
} Type;

// The modifiers that change what an instruction does.
// clang-format off
#define MODIFIERS(X) \
    X(rn) X(rz) X(rm) X(rp) X(rna) X(rni) X(rzi) X(rmi) X(rpi) X(ftz) X(sat) X(approx) X(NaN) \
    X(relu) X(lo) X(hi) X(wide) X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(ls) X(hs) X(equ) X(neu) \
    X(ltu) X(leu) X(gtu) X(geu) X(num) X(nan) X(and) X(or) X(xor) X(add) X(min) X(max) X(inc) \
    X(dec) X(exch) X(cas) X(popc) X(l) X(r) X(clamp) X(shiftamt) X(global) X(shared) X(to) X(cg) \
    X(up) X(down) X(bfly) X(all) X(any) X(ballot) X(trans) X(m16n8k8) X(arrive) X(red) \
    X(param) X(cc) X(satfinite) \
    X(volatile) X(relaxed) X(acquire) X(release) X(acq_rel) X(cta) X(cluster) X(cv) \
    X(sync_restrict) X(bulk) X(tensor) X(reduce) X(multicast) X(read) X(noinc) X(expect_tx) \
    X(arrive_drop) X(noComplete) X(mma_async)
// clang-format on
#define X(name) MODIFIER_##name,
enum { MODIFIERS(X) MODIFIER_COUNT };
#undef X
#define HAS(in, name) ((bool)((in)->modifiers >> MODIFIER_##name & 1))

// A register, [register + offset], {a vector} or a|pair.
typedef struct {
    int reg;
    uint8_t count;
    bool negated, is_predicate, is_address;
    int* all;  // the registers, if there are several
    int64_t offset;
} Operand;

// Registers that the interpreter sets. SINK takes results that are thrown away.
enum {
    SINK,
    TID,
    NTID = TID + 3,
    CTAID = NTID + 3,
    NCTAID = CTAID + 3,
    LANEID = NCTAID + 3,
    WARPID,
    LANEMASK,  // eq, lt, le, gt, ge
    CLUSTERID = LANEMASK + 5,
    NCLUSTERID = CLUSTERID + 3,
    CLUSTER_CTAID = NCLUSTERID + 3,
    CLUSTER_NCTAID = CLUSTER_CTAID + 3,
    CLUSTER_CTARANK = CLUSTER_NCTAID + 3,
    CLUSTER_NCTARANK,
    IS_EXPLICIT_CLUSTER,
    SMID,
    NSMID,
    GRIDID,
    CLOCK,
    CLOCK_HIGH,
    GRID_WORKSPACE,  // the high and the low half of its address
    DYNAMIC_SHARED_SIZE = GRID_WORKSPACE + 2,
    TOTAL_SHARED_SIZE,
    DYNAMIC_SHARED,
    CARRY,
    SPECIAL_REGISTERS,
};

typedef struct Constant {
    int reg;
    uint64_t value;
} Constant;

typedef enum { MOVE, INTEGER, FLOAT, MEMORY, SHUFFLE, TENSOR, CONTROL, UNITS } Unit;

// Which lanes must reach an instruction before any executes it.
typedef enum { ALONE, MEMBERS, LIVE_LANES, WHOLE_WARP } Company;

// Two strong accesses (atomic, volatile, relaxed, ...) do not race if each is in the other's scope.
typedef enum { WEAK, STRONG_IN_CLUSTER, STRONG } Strength;

// What a handler needs of a warp. running.h has the rest.
typedef struct {
    Lanes* registers;
} Warp;

typedef struct Instruction Instruction;
typedef void Handler(Warp* w, Instruction* in, uint32_t mask);

typedef struct {
    int64_t executed, flops;
    int64_t wavefronts, conflicts;  // shared memory's cycles, and those beyond the fewest possible
    int64_t sectors, bytes;         // of global memory, moved and used
} Counts;

// A place in the source. In an inlined function it has the place that called that function.
typedef struct SourceLine {
    const char* file;
    int line;
    const struct SourceLine* caller;
} SourceLine;

struct Instruction {
    unsigned __int128 modifiers;
    Handler* run;
    Operand guard;  // with a count of 0 if there is none
    Company company;
    bool is_join;  // lanes that went different ways may meet here
    bool is_move, uses_wgmma_registers, has_cache_policy;
    const Type* type[4];
    int operands;
    int target;  // of a branch
    Operand operand[MAX_OPERANDS];
    Unit unit;
    Strength strength;
    char spaces[2];  // in the order named: g for global, s for shared, c for shared::cluster

    const char* text;
    const SourceLine* source;  // NULL without -lineinfo
    Counts counts;
};

// decode.c. Returns NULL, or the part of the opcode that is not simulated.
const char* decode(Instruction* in, char* opcode);

const Type* type_named(const char* name);  // types.c

static inline int type_bytes(const Type* type) {
    return type->bits / 8 << type->packed;
}

// ---------------------------------------------------------------------------------------------
// Reading PTX

typedef struct {
    const char* text;
    int length;
} Token;

// A name at the top of a module: a function or a variable.
typedef struct {
    Token name;
    const char* start;  // of its declaration
    uint64_t address;   // of a variable, once it is set up
    const Module* module;
} Global;

struct Module {
    const char* ptx;
    int architecture;
    const char* machine_code;  // an ELF file for this GPU, or NULL
    Global* globals;
    int global_count;
    char** files;
    int file_count;
};

typedef struct {
    Token space;  // .reg, .shared, ...
    const Type* type;
    bool external;
    int alignment, vector;
} Declaration;

// binary.c
int machine_code_registers(const char* elf, const char* symbol);

// module.c. A cursor is a place in the PTX, and these move it on.
Token next_token(const char** cursor);
Token peek_token(const char* cursor);
bool accept_token(const char** cursor, const char* text);
void expect_token(const char** cursor, const char* text);
bool token_is(Token token, const char* text);
bool same_token(Token a, Token b);
uint64_t read_number(const char** cursor, const Type* type);
Declaration read_declaration(const char** cursor);                   // up to the name
int read_size(const char** cursor, const Declaration* declaration);  // the bytes, after the name
void unreadable(const char* cursor, const char* why) __attribute__((noreturn));
void module_index(Module* module);
Global* module_find(const Module* module, Token name);
uint64_t module_variable(Global* global);

// ---------------------------------------------------------------------------------------------
// Executing

static inline uint64_t* lanes(const Warp* w, const Instruction* in, int operand) {
    return w->registers[in->operand[operand].reg];
}

static inline uint64_t* element(const Warp* w, const Operand* operand, int i) {
    return w->registers[operand->count > 1 ? operand->all[i] : operand->reg];
}

static inline void write_lanes(uint64_t* dst, const uint64_t* src, uint32_t mask) {
    if (mask == ALL_LANES) {
        memcpy(dst, src, sizeof(Lanes));
    } else {
        FOR_LANES(lane, mask) {
            dst[lane] = src[lane];
        }
    }
}

static inline uint32_t true_lanes(const Warp* w, const Operand* predicate) {
    const uint64_t* p = w->registers[predicate->reg];
    uint64_t mask = 0;
    for (uint64_t i = 0; i < 32; i++) {
        mask |= (p[i] & 1) << i;
    }
    return predicate->negated ? ~(uint32_t)mask : (uint32_t)mask;
}

// The low bits of x as a value of an integer type.
static inline int64_t extend(uint64_t x, const Type* type) {
    const uint64_t top = 1ULL << ((type->bits - 1) & 63);
    const uint64_t sign = type->kind == 's' ? top : 0;
    return (int64_t)(((x & (2 * top - 1)) ^ sign) - sign);
}

// running.c
void kernel_fault(const Warp* w, const Instruction* in, uint32_t lane, const char* format, ...)
    PRINTF_LIKE(4) __attribute__((noreturn));
const char* place_in_source(const Instruction* in);

Handler no_effect;

// access.c. One lane reads or writes, with all the checks; `read` or `written` is NULL.
void access_for_lane(Warp* w, Instruction* in, uint32_t lane, uint64_t address, int bytes,
                     char* read, const char* written);
uint64_t combine_values(const Instruction* in, uint64_t old, uint64_t x);  // as atom and redux do

// counters.c
void counters_add_kernel(const Kernel* kernel);
void count_shared(Instruction* in, uint32_t mask, const uint64_t* addresses, int bytes);
// Returns the bytes of the sectors that `user`, a thread block that reads or writes, has not used
// yet.
int count_global(Instruction* in, uint32_t mask, const uint64_t* addresses, int bytes,
                 uint64_t user);

// NOLINTBEGIN(clang-analyzer-optin.performance.Padding): the fields are in the tables' order
// An opcode, for the tables that each file of handlers keeps. `modifiers` lists all that it takes,
// and `kinds` those of the first type that this entry is for.
typedef struct {
    const char *name, *kinds;
    Handler* run;
    Unit unit;
    const char* modifiers;
    Company company;
} Opcode;
// NOLINTEND(clang-analyzer-optin.performance.Padding)

#define CACHE_HINTS                                                                         \
    "L1::no_allocate L1::evict_first L1::evict_last L1::evict_normal L1::evict_unchanged "  \
    "L2::evict_first L2::evict_last L2::evict_normal L2::evict_unchanged L2::64B L2::128B " \
    "L2::256B L2::cache_hint"

extern const Opcode arithmetic_opcodes[], convert_opcodes[], video_opcodes[], access_opcodes[],
    copy_opcodes[], bulk_opcodes[], warp_opcodes[], tensor_opcodes[], wmma_opcodes[],
    wgmma_opcodes[], control_opcodes[], barrier_opcodes[], mbarrier_opcodes[], order_opcodes[];
