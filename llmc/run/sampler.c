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

// If a text is longer than the model's context, the model starts again from its end. That leaves
// room for the tokens that are still to come, but for at most half the context.
static int64_t tokens_kept(int64_t context, int64_t still_to_come) {
    return context - min64(still_to_come - 1, context / 2);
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
    s.prompt = prompt_length(c, prompt_file->count);
    s.tokens = HOST_ALLOC(int32_t, s.prompt + c->length);
    if (s.prompt > config->data.seq_len) {
        say("note: the prompt has %ld tokens, and the model sees only the last %ld", s.prompt,
            tokens_kept(config->data.seq_len, c->length));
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

// ---------------------------------------------------------------------------------------------
// The text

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

// The bytes at the end of a text that start a UTF-8 character, and are too few for it.
static int incomplete_bytes(const char* text, size_t bytes) {
    for (int count = 1; count < 4 && (size_t)count <= bytes; count++) {
        const unsigned char byte = text[bytes - count];
        const int size = __builtin_clz(~((unsigned)byte << 24));  // its leading ones
        if (size != 1) {
            return size > count && size <= 4 ? count : 0;
        }
    }
    return 0;
}

// Prints the tokens from `first` on, at once. A token may end in the middle of a character.
static void print_tokens(Sampler* s, int64_t first, bool is_last) {
    size_t new_bytes;
    char* new_text = decode(&new_bytes, s, first, s->count);
    const size_t bytes = s->held_bytes + new_bytes;
    char* text = HOST_ALLOC(char, bytes);
    memcpy(text, s->held, s->held_bytes);
    memcpy(text + s->held_bytes, new_text, new_bytes);
    s->held_bytes = is_last ? 0 : incomplete_bytes(text, bytes);
    memcpy(s->held, text + bytes - s->held_bytes, s->held_bytes);
    char* printable = text_printable(text, (int64_t)bytes - s->held_bytes);
    if (job.rank == 0) {
        fputs(printable, stdout);
        fflush(stdout);
    }
    free(printable);
    free(text);
    free(new_text);
}

// This waits until the prompt has been read, so that its progress does not cut into the text.
static void print_prompt(Sampler* s) {
    enum { PROMPT_SHOWN = 200 };  // tokens
    s->first_token_at = now_seconds();
    say("sample %ld\n---", s->step);
    if (job.rank == 0 && s->prompt > PROMPT_SHOWN) {
        fputs("...", stdout);
    }
    print_tokens(s, max64(0, s->prompt - PROMPT_SHOWN), false);
}

// ---------------------------------------------------------------------------------------------
// The tokens

void sampler_begin(Sampler* s, int64_t step) {
    s->step = step;
    s->count = s->prompt;
    s->end = s->prompt + s->config->length;
    s->start = now_seconds();
    s->first_token_at = 0;
}

bool sampler_needs_prefill(const Sampler* s) {
    return s->count == s->prompt || s->count - s->first > s->config->context;
}

int64_t sampler_start_prefill(Sampler* s) {
    const int64_t context = s->config->context;
    s->first = s->count > context ? s->count - tokens_kept(context, s->end - s->count) : 0;
    s->document = s->count - 1;
    while (s->document > s->first && s->tokens[s->document] != s->eot) {
        s->document--;
    }

    // Once the text has begun, lines of progress would break into it, so there are none.
    const bool shows_progress = s->count == s->prompt;
    progress_begin("sample", s->step, shows_progress ? 1 : 0);
    return s->count - s->first;
}

void sampler_fill(Batch* batch, const Sampler* s) {
    const int64_t count = s->count - s->first;
    uint32_t* marked = HOST_ALLOC(uint32_t, count + 1);  // the token to come is not known yet
    for (int64_t i = 0; i < count; i++) {
        const int32_t token = s->tokens[s->first + i];
        marked[i] = token == s->eot ? token | STARTS_DOCUMENT : (uint32_t)token;
    }
    batch_set_sequence(batch, 0, marked, count);
    free(marked);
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
        // The noise is at most 4.6 below 0.99, and at most 36.7 for any uniform of 52 bits.
        const double most_noise = uniform < 0.99 ? 5 : 40;
        if (x_to_float(host[i]) + s->config->temperature * most_noise <= best) {
            continue;  // this saves the two logarithms for nearly all ids
        }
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
    if (s->count == s->prompt) {
        print_prompt(s);
    }
    if (token == s->config->stop_token) {
        s->end = s->count;
        return;
    }
    if (token == s->eot) {
        s->document = s->count;
    }
    s->tokens[s->count++] = token;
    print_tokens(s, s->count - 1, false);
}

static json_t* decode_to_json(const Sampler* s, int64_t first, int64_t end) {
    size_t bytes;
    char* text = decode(&bytes, s, first, end);
    json_t* string = json_from_bytes(text, (int64_t)bytes);
    free(text);
    return string;
}

json_t* sampler_finish(Sampler* s) {
    if (s->first_token_at == 0) {  // it was stopped before the first token
        return NULL;
    }
    print_tokens(s, s->count, true);
    say("\n---");
    const int64_t later_tokens = s->count - s->prompt - 1;
    if (later_tokens > 0) {
        say("the first token took %.3g s, and each later one %.3g ms", s->first_token_at - s->start,
            1e3 * (now_seconds() - s->first_token_at) / (double)later_tokens);
    }
    if (s->count < s->end) {
        return NULL;
    }
    return json_pack("{sI so so}", "step", (json_int_t)s->step, "prompt",
                     decode_to_json(s, 0, s->prompt), "sample",
                     decode_to_json(s, s->prompt, s->end));
}
