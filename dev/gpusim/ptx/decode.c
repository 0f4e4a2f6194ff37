// Splits an opcode such as ld.shared.v4.f32 into its handler, types and modifiers. Every part must
// be one that the handler's table lists, so that nothing is ever silently misread.
#include "ptx.h"

#define X(name) #name,
static const char* const modifier_names[] = {MODIFIERS(X)};
#undef X
_Static_assert(MODIFIER_COUNT <= 128, "the modifiers are the bits of one word");

static bool is_listed(const char* list, const char* word) {
    const size_t length = strlen(word);
    for (const char* at = list; at && (at = strstr(at, word)); at += length) {
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || at[length] == 0)) {
            return true;
        }
    }
    return false;
}

static void set_modifier(Instruction* in, const char* part) {
    const size_t length = strcspn(part, ":");  // shared::cta is shared
    for (int m = 0; m < MODIFIER_COUNT; m++) {
        if (strncmp(modifier_names[m], part, length) == 0 && !modifier_names[m][length]) {
            in->modifiers |= (unsigned __int128)1 << m;
        }
    }
}

static const char* apply(Instruction* in, const Opcode* opcode, char* const* parts, int count) {
    in->run = opcode->run;
    in->unit = opcode->unit;
    in->company = opcode->company;
    in->modifiers = 0;
    for (int i = 0; i < count; i++) {
        const bool is_wgmma_shape = strncmp(parts[i], "m64n", 4) == 0;
        if (!is_listed(opcode->modifiers, is_wgmma_shape ? "m64nNkK" : parts[i])) {
            return parts[i];
        }
        set_modifier(in, parts[i]);
    }
    return NULL;
}

static void describe_access(Instruction* in, const char* name, char* const* parts, int count) {
    for (int i = 0, spaces = 0; i < count; i++) {
        if (spaces < COUNT(in->spaces) &&
            is_listed("global shared shared::cta shared::cluster", parts[i])) {
            in->spaces[spaces++] = (char)(strstr(parts[i], "cluster") ? 'c' : parts[i][0]);
        }
        in->has_cache_policy |= strcmp(parts[i], "L2::cache_hint") == 0;
    }
    if (strcmp(name, "red") == 0) {
        set_modifier(in, name);
    }
    if (in->unit == MEMORY && (is_listed("atom red", name) || HAS(in, volatile) ||
                               HAS(in, relaxed) || HAS(in, acquire) || HAS(in, release))) {
        in->strength = HAS(in, cta) || HAS(in, cluster) ? STRONG_IN_CLUSTER : STRONG;
    }
}

const char* decode(Instruction* in, char* opcode) {
    static const Opcode* const tables[] = {
        arithmetic_opcodes, convert_opcodes, video_opcodes,    access_opcodes, copy_opcodes,
        bulk_opcodes,       warp_opcodes,    tensor_opcodes,   wmma_opcodes,   wgmma_opcodes,
        control_opcodes,    barrier_opcodes, mbarrier_opcodes, order_opcodes};
    const char* name = strsep(&opcode, ".");
    char* parts[32];
    int part_count = 0;
    int type_count = 0;
    for (char* part; part_count < COUNT(parts) && (part = strsep(&opcode, "."));) {
        if (type_named(part) && type_count < COUNT(in->type)) {
            in->type[type_count++] = type_named(part);
        } else {
            parts[part_count++] = part;
        }
    }

    const char* unknown = name;
    for (int t = 0; t < COUNT(tables); t++) {
        for (const Opcode* o = tables[t]; o->name; o++) {
            const bool fits = !o->kinds || (in->type[0] && strchr(o->kinds, in->type[0]->kind));
            if (is_listed(o->name, name) && fits && !(unknown = apply(in, o, parts, part_count))) {
                in->is_move = strcmp(name, "mov") == 0;
                describe_access(in, name, parts, part_count);
                return NULL;
            }
        }
    }
    return unknown;
}
