// Just the JSON that our files need, and the pairs of strings that they mostly hold.
#pragma once

#include <stdio.h>

#include "llmc/base.h"

typedef struct {
    char** strings;  // key, value, key, value, ...
    int count;
} Metadata;

// Replaces the key's value, if it has one.
void metadata_set(Metadata* metadata, const char* key, const char* format, ...) PRINTF_LIKE(3);
const char* metadata_get(const Metadata* metadata, const char* key);  // or NULL
void metadata_free(Metadata* metadata);

// A place in a text that ends with a NUL. Whatever is not as expected there ends the job.
typedef struct {
    const char* path;
    char *start, *at;
} Json;

// Steps through a list or an object: true while there is another item, the `index`-th.
bool json_more(Json* json, int index, const char* brackets);
int64_t json_count(Json* json);
const char* json_string(Json* json);  // decoded in place
const char* json_key(Json* json);
void json_metadata(Json* json, Metadata* metadata);  // an object of strings
void json_end(Json* json, int64_t bytes);            // only space remains of so many
void json_damaged(const Json* json, const char* expected) __attribute__((noreturn));

// Any bytes, as valid JSON from which json_string gets the same bytes back.
void json_write_string(FILE* out, const char* text, int64_t bytes);
