#include "crc32.h"

enum { STRIDE = 16 };

// table[k][b] is what byte b adds when k more bytes follow it, so that 16 lookups run at once.
static uint32_t table[STRIDE][256];

static void fill_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8 * STRIDE; bit++) {
            crc = (crc >> 1) ^ (crc & 1 ? 0xedb88320 : 0);
            table[bit / 8][byte] = crc;
        }
    }
}

uint32_t crc32_add(uint32_t crc, const void* data, int64_t bytes) {
    if (!table[0][1]) {
        fill_table();
    }
    const unsigned char* s = data;
    for (crc = ~crc; bytes >= STRIDE; bytes -= STRIDE, s += STRIDE) {
        uint32_t next = 0;
#pragma GCC unroll 16
        for (int i = 0; i < STRIDE; i++) {
            next ^= table[STRIDE - 1 - i][s[i] ^ (i < 4 ? (crc >> 8 * i) & 0xff : 0)];
        }
        crc = next;
    }
    for (; bytes > 0; bytes--, s++) {
        crc = (crc >> 8) ^ table[0][*s ^ (crc & 0xff)];
    }
    return ~crc;
}
