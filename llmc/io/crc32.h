// zlib's CRC-32, so that any language can check our files. Start with 0, and chain the results.
#pragma once

#include "llmc/base.h"

uint32_t crc32_add(uint32_t crc, const void* data, int64_t bytes);
