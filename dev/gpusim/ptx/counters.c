// What each kernel did, for tuning without a GPU. These are counts of PTX, which ptxas has yet to
// fuse and prune, so they compare two versions of a kernel and predict no time.
#include <inttypes.h>
#include <stdio.h>

#include "ptx.h"

enum { BANKS = 32, SECTOR = 32, WORST_LINES = 3 };

static const Kernel** kernels;
static int kernel_count;

void counters_add_kernel(const Kernel* kernel) {
    *APPEND(kernels, kernel_count) = kernel;
}

// Puts each lane's address / unit in `out` once, and returns how many there are.
static int distinct(uint64_t out[32], uint32_t mask, const uint64_t* addresses, int unit) {
    int count = 0;
    FOR_LANES(lane, mask) {
        int i = 0;
        for (out[count] = addresses[lane] / unit; out[i] != out[count];) {
            i++;
        }
        count += i == count;
    }
    return count;
}

// The banks serve 128 bytes a cycle, so accesses of 8 and 16 bytes go a half and a quarter of the
// warp at a time. Different words of one bank take a cycle each.
void count_shared(Instruction* in, uint32_t mask, const uint64_t* addresses, int bytes) {
    const int unit = MAX(bytes, 4);
    const int together = 4 * BANKS / unit;
    for (int first = 0; first < 32; first += together) {
        uint64_t units[32];
        const int count =
            distinct(units, mask & ALL_LANES >> (32 - together) << first, addresses, unit);
        int in_bank[BANKS] = {0};
        int cycles = 0;
        for (int i = 0; i < count; i++) {
            const int n = ++in_bank[units[i] % together];
            cycles = MAX(cycles, n);
        }
        in->counts.wavefronts += cycles;
        in->counts.conflicts += MAX(cycles - 1, 0);
    }
}

// A cache is taken to hold what one thread block has read or written, and nothing more.
int count_global(Instruction* in, uint32_t mask, const uint64_t* addresses, int bytes,
                 uint64_t user) {
    static uint64_t cache[1 << 20];
    uint64_t units[32];
    in->counts.bytes += distinct(units, mask, addresses, bytes) * bytes;
    const int sectors = distinct(units, mask, addresses, SECTOR);
    in->counts.sectors += sectors;
    int misses = 0;
    for (int i = 0; i < sectors; i++) {
        const uint64_t tag = mix(user, units[i]);
        misses += cache[tag % COUNT(cache)] != tag;
        cache[tag % COUNT(cache)] = tag;
    }
    return misses * SECTOR;
}

static int64_t conflicts(const Instruction* in) {
    return in->counts.conflicts;
}

static int64_t unused_bytes(const Instruction* in) {
    return SECTOR * in->counts.sectors - in->counts.bytes;
}

static void print_worst(FILE* out, const Kernel* k, int64_t (*cost)(const Instruction*),
                        const char* what) {
    for (int64_t below = INT64_MAX, n = 0; n < WORST_LINES; n++) {
        const Instruction* worst = NULL;
        for (const Instruction* in = k->code; in < k->code + k->length; in++) {
            worst = cost(in) < below && cost(in) > (worst ? cost(worst) : 0) ? in : worst;
        }
        if (worst) {
            below = cost(worst);
            fprintf(out, "    %" PRId64 " %s at %s\n", below, what, place_in_source(worst));
        }
    }
}

static void print_instructions(FILE* out, const Kernel* k) {
    static const char* const unit_names[UNITS] = {"move",    "integer", "float",  "memory",
                                                  "shuffle", "tensor",  "control"};
    int64_t executed[UNITS] = {0};
    Counts sum = {0};
    for (const Instruction* in = k->code; in < k->code + k->length; in++) {
        executed[in->unit] += in->counts.executed;
        sum.flops += in->counts.flops;
        sum.wavefronts += in->counts.wavefronts;
        sum.conflicts += in->counts.conflicts;
        sum.sectors += in->counts.sectors;
        sum.bytes += in->counts.bytes;
    }
    fputc(' ', out);
    for (int unit = 0; unit < UNITS; unit++) {
        fprintf(out, " %s=%" PRId64, unit_names[unit], executed[unit]);
    }
    fprintf(out,
            "\n  tensor_flops=%" PRId64 " shared_cycles=%" PRId64 " bank_conflicts=%" PRId64
            " sectors=%" PRId64 " bytes_used=%" PRId64 "\n",
            sum.flops, sum.wavefronts, sum.conflicts, sum.sectors, sum.bytes);
    print_worst(out, k, conflicts, "bank conflicts");
    print_worst(out, k, unused_bytes, "bytes moved but not used");
}

// In one piece, so that ranks do not interleave.
void counters_print(void) {
    char* text = NULL;
    size_t length;
    FILE* out = open_memstream(&text, &length);
    int64_t launches = 0;
    int64_t kernel_bytes = 0;
    for (int i = 0; i < kernel_count; i++) {
        const Kernel* k = kernels[i];
        launches += k->launches;
        kernel_bytes += k->bytes_moved;
        if (k->launches > 0) {
            fprintf(out,
                    "gpusim: GPU %d: %s\n  launches=%ld registers=%d threads=%lu shared_bytes=%lu "
                    "bytes_moved=%ld\n",
                    sim.device, k->name, k->launches, k->hardware_registers, k->last_threads,
                    k->static_shared + k->last_dynamic_shared, k->bytes_moved);
        }
        if (k->launches > 0 && !sim.dry) {
            print_instructions(out, k);
        }
    }
    const Totals* t = &sim.totals;
    fprintf(out,
            "gpusim: GPU %d: host_waits=%ld launches=%ld matmuls=%ld copies=%ld collectives=%ld "
            "send_recvs=%ld peak_bytes=%ld copy_bytes=%ld kernel_bytes=%ld\n",
            sim.device, t->host_waits, launches, t->matmuls, t->copies, t->collectives,
            t->send_recvs, t->peak_bytes, t->copy_bytes, kernel_bytes);
    fclose(out);
    fputs(text, stderr);
    free(text);
}
