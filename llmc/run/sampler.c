// The host's part of sampling: the tokens so far, the choice of the next one, and their text.
#include <jansson.h>
#include <unistd.h>

#include "run.h"

// An llm.c tokenizer file has a header, and then for each token a length byte and its text.
static void load_token_texts(Sampler* s, const char* path, const TokenizerInfo* tokenizer) {
    enum { MAGIC = 20240328, HEADER_BYTES = 1024 };
    MappedFile file;
    fail_on(file_map(&file, path));
    struct {
        int32_t magic, version, tokens;
    } header = {0};
    memcpy(&header, file.data, min64(file.bytes, sizeof header));
    if (header.magic != MAGIC || header.version < 1 || header.version > 2) {
        fail_on(
            file_is_not(path, "an llm.c tokenizer file of version 1 or 2", file.data, file.bytes));
    }
    const unsigned char* data = memcpy(host_alloc(file.bytes), file.data, file.bytes);
    const int64_t bytes = file.bytes;
    file_unmap(&file);

    s->known_ids = clamp64(header.tokens, 0, bytes);
    s->token_texts = HOST_ALLOC(const unsigned char*, s->known_ids);
    int64_t at = HEADER_BYTES;
    int64_t id = 0;
    for (; id < s->known_ids && at < bytes; id++) {
        s->token_texts[id] = data + at;
        at += 1 + data[at];
    }
    if (id == 0 || id < header.tokens || at > bytes) {
        fail("%s is cut short: it lacks some of its %d tokens; copy it again", path, header.tokens);
    }
    if (s->known_ids != tokenizer_number(tokenizer, "tokenizer_size", s->known_ids)) {
        fail("%s has %ld tokens, so it is not the tokenizer of %s", path, s->known_ids,
             tokenizer->source);
    }
}

Sampler sampler_create(const Config* config, const TokenizerInfo* tokenizer,
                       const TokenStream* prompt_file) {
    const SampleConfig* c = &config->sample;
    const int64_t vocab = config->model.vocab;
    const char* beside_shards = metadata_get(tokenizer->keys, "tokenizer_file");
    const char* hash = metadata_get(tokenizer->keys, "tokenizer_hash");
    Sampler s = {c, config->seed, config->data.doc_mask ? config->data.eot : -1};

    if (c->tokenizer || (beside_shards && access(beside_shards, F_OK) == 0)) {
        load_token_texts(&s, c->tokenizer ? c->tokenizer : beside_shards, tokenizer);
    }
    const bool tokens_are_bytes =
        hash ? strcmp(hash, "bytes") == 0 : !s.token_texts && vocab <= 256;
    if (!s.token_texts && tokens_are_bytes) {
        s.known_ids = 256;
    } else if (!s.token_texts) {
        s.known_ids = tokenizer_number(tokenizer, "tokenizer_size", 0);
        say("note: samples are printed as token ids; --tokenizer FILE turns them into text");
    }

    if (c->prompt && (!tokens_are_bytes || vocab < 256)) {
        fail("--prompt needs a model whose tokens are the 256 bytes; for this model, make a shard "
             "of the prompt with data/prepare.py, and give it as --prompt-file");
    }
    if (prompt_file->count > 1 << 24) {
        fail("--prompt-file %s has %ld tokens, and the limit is 16M", c->prompt_file,
             prompt_file->count);
    }
    s.prompt = c->prompt ? (int64_t)strlen(c->prompt) : max64(1, prompt_file->count);
    s.tokens = HOST_ALLOC(int32_t, s.prompt + c->length);
    if (s.prompt > config->data.seq_len) {
        say("note: the prompt has %ld tokens, and the model sees only the last %ld", s.prompt,
            config->data.seq_len);
    }
    s.tokens[0] = tokens_are_bytes && vocab > '\n' ? '\n' : (int32_t)config->data.eot;
    if (c->prompt) {
        for (int64_t i = 0; i < s.prompt; i++) {
            s.tokens[i] = (unsigned char)c->prompt[i];
        }
    }
    tokens_read(s.tokens, prompt_file, 0, prompt_file->count);
    return s;
}

void sampler_begin(Sampler* s, int64_t step) {
    s->step = step;
    s->count = s->prompt;
    s->end = s->prompt + s->config->length;
}

int64_t sampler_fill(Batch* batch, const Sampler* s, int64_t context) {
    const int64_t count = min64(s->count, context);
    uint32_t* marked = HOST_ALLOC(uint32_t, count + 1);  // the token to come is not known yet
    for (int64_t i = 0; i < count; i++) {
        const int32_t token = s->tokens[s->count - count + i];
        marked[i] = token == s->eot ? token | STARTS_DOCUMENT : (uint32_t)token;
    }
    batch_set_sequence(batch, 0, marked, count);
    free(marked);
    return count - 1;
}

// The Gumbel-max trick: the largest logit + Gumbel noise is a sample from the softmax. It needs no
// sum over the vocabulary, so each TP rank finds its own largest, and every layout gives one token.
void sampler_choose(Sampler* s, const floatX* logits, Range owned) {
    const uint64_t key = hash64(hash64(s->seed, s->step), s->count);
    const int64_t known = s->known_ids ? s->known_ids - owned.first : owned.count;
    const int64_t count = logits ? clamp64(known, 0, owned.count) : 0;
    floatX* host = HOST_ALLOC(floatX, count);
    if (count > 0) {
        device_download(host, logits, count * (int64_t)sizeof(floatX));
    }
    double best = -INFINITY;
    int64_t choice = 0;
    for (int64_t i = 0; i < count; i++) {
        const double uniform = ((double)(hash64(key, owned.first + i) >> 12) + 0.5) * 0x1p-52;
        const double score = x_to_float(host[i]) - s->config->temperature * log(-log(uniform));
        if (score > best) {
            best = score;
            choice = owned.first + i;
        }
    }
    free(host);
    // Of the ranks that have the best score, the one with the lowest id wins.
    const bool has_best = best == job_max(best);
    const int32_t token = (int32_t)job_min(has_best ? (double)choice : INFINITY);
    if (token == s->config->stop_token) {
        s->end = s->count;
    } else {
        s->tokens[s->count++] = token;
    }
}

// Returns a new string: the text of the tokens [first, end), or their ids if it is not known.
static char* decode(size_t* bytes, const Sampler* s, int64_t first, int64_t end) {
    char* text;
    FILE* out = open_memstream(&text, bytes);
    for (const int32_t* id = s->tokens + first; id < s->tokens + end; id++) {
        if (s->token_texts && *id < s->known_ids) {
            fwrite(s->token_texts[*id] + 1, 1, s->token_texts[*id][0], out);
        } else if (s->known_ids == 256 && *id < 256) {
            fputc(*id, out);
        } else {
            fprintf(out, " %d", *id);
        }
    }
    fclose(out);
    return text;
}

static json_t* decode_to_json(const Sampler* s, int64_t first, int64_t end) {
    size_t bytes;
    char* text = decode(&bytes, s, first, end);
    json_t* string = json_from_bytes(text, (int64_t)bytes);
    free(text);
    return string;
}

json_t* sampler_finish(const Sampler* s) {
    enum { PROMPT_SHOWN = 200 };  // tokens
    size_t bytes;
    char* text = decode(&bytes, s, max64(0, s->prompt - PROMPT_SHOWN), s->count);
    char* printable = text_printable(text, (int64_t)bytes);  // it may have NULs
    say("sample %ld\n---\n%s%s\n---", s->step, s->prompt > PROMPT_SHOWN ? "..." : "", printable);
    free(printable);
    free(text);
    if (s->count < s->end) {
        return NULL;
    }
    return json_pack("{sI so so}", "step", (json_int_t)s->step, "prompt",
                     decode_to_json(s, 0, s->prompt), "sample",
                     decode_to_json(s, s->prompt, s->end));
}
