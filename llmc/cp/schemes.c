// The table of the schemes. To add one, define its CpScheme in a new file here, and give it a row.
#include "llmc/cp.h"

// clang-format off
#define SCHEMES(ROW)        \
    ROW(ring_attention)     \
    ROW(ulysses_attention)  \
    ROW(megatron_attention) \
    ROW(balanced_attention)
// clang-format on

// The rows are used twice: to declare the schemes, and to list their addresses.
#define DECLARE(scheme) extern const CpScheme scheme;
#define ADDRESS(scheme) &(scheme),

SCHEMES(DECLARE)

const CpScheme* const CP_SCHEMES[] = {SCHEMES(ADDRESS) NULL};
