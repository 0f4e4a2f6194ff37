// The metadata of checkpoints and shards, and any bytes as JSON text.
#pragma once

#include "llmc/common.h"

// A path or a sample may contain any bytes, but a JSON string must be Unicode. So a byte that is
// not valid UTF-8 is stored as the private-use character U+F700 + byte.
typedef struct json_t json_t;  // Jansson's
json_t* json_from_bytes(const char* text, int64_t bytes);

// A file's metadata is a JSON object of strings. In memory those strings hold the original bytes:
// metadata_decode restores them after parsing, and returns false for any other kind of JSON.
bool metadata_decode(json_t* metadata);
json_t* metadata_encode(json_t* metadata);  // returns a new object, for writing
void metadata_set(json_t* metadata, const char* key, const char* format, ...) PRINTF_LIKE(3);
const char* metadata_get(const json_t* metadata, const char* key);  // NULL if there is no such key
