#include "sampler.h"

#include <math.h>

#include "dataloader.h"
#include "llmc/io/rundir.h"
#include "llmc/io/text.h"
#include "llmc/system/job.h"

enum { SHOWN = 200 };  // of a long prompt's tokens

Sampler sampler_begin(const Options* o, const Tokenizer* tokenizer, const TokenStream* file,
                      int64_t step) {
    const int64_t prompt = o->prompt ? (int64_t)strlen(o->prompt) : max64(1, file->count);
    Sampler s = {o, tokenizer, step, NULL, prompt, prompt, prompt + o->sample_length};
    s.tokens = host_alloc(s.end * (int64_t)sizeof(int32_t));
    s.tokens[0] = tokenizer_is_bytes(tokenizer, o->vocab) && o->vocab > '\n' ? '\n' : (int)o->eot;
    for (int64_t i = 0; o->prompt && i < prompt; i++) {
        s.tokens[i] = (unsigned char)o->prompt[i];
    }
    tokens_read(file, s.tokens, 0, file->count);
    return s;
}

int64_t sampler_fill(const Sampler* s, int32_t* inputs, int32_t* targets, int64_t length,
                     int64_t pitch) {
    const int64_t count = min64(s->count, length);
    for (int64_t i = 0; i < pitch; i++) {
        inputs[i] = i < count ? s->tokens[s->count - count + i] : 0;
        targets[i] = i < count ? 0 : NO_TARGET;
    }
    return count - 1;
}

// The largest of logit + Gumbel noise is a draw from the softmax. That needs no sum over the
// vocabulary, so TP's ranks each offer their best, and any layout draws the same token.
void sampler_choose(Sampler* s, const floatX* device_logits, IdRange held) {
    const Options* o = s->options;
    const uint64_t key = hash64(hash64(o->seed, s->step), s->count);
    const int64_t real = s->tokenizer->size ? s->tokenizer->size - held.first : held.count;
    const int64_t count = device_logits ? clamp64(real, 0, held.count) : 0;
    floatX* logits = host_alloc(count * (int64_t)sizeof(floatX));
    if (count > 0) {
        device_download(logits, device_logits, count * (int64_t)sizeof(floatX));
    }
    double best = -INFINITY;
    int64_t choice = 0;
    for (int64_t i = 0; i < count; i++) {
        const double uniform = ((double)(hash64(key, held.first + i) >> 12) + 0.5) * 0x1p-52;
        const double score = x_to_float(logits[i]) - o->temperature * log(-log(uniform));
        if (score > best) {
            best = score;
            choice = held.first + i;
        }
    }
    free(logits);
    s->tokens[s->count++] = (int32_t)-job_max(best == job_max(best) ? (double)-choice : -INFINITY);
}

// The caller frees it.
static char* decode(const Sampler* s, size_t* bytes, int64_t first, int64_t end) {
    char* text;
    FILE* out = open_memstream(&text, bytes);
    tokenizer_decode(s->tokenizer, out, s->tokens + first, end - first);
    fclose(out);
    return text;
}

void sampler_finish(Sampler* s, FILE* log) {
    log = s->count == s->end ? log : NULL;
    size_t bytes;
    char* text = decode(s, &bytes, max64(0, s->prompt - SHOWN), s->count);
    char* shown = text_printable(text, (int64_t)bytes);
    say("sample %" PRId64 "\n---\n%s%s\n---", s->step, s->prompt > SHOWN ? "..." : "", shown);
    free(shown);
    free(text);
    for (int part = 0; log && part < 2; part++) {
        text = decode(s, &bytes, part ? s->prompt : 0, part ? s->count : s->prompt);
        if (part == 0) {
            fprintf(log, "{\"step\": %" PRId64, s->step);
        }
        fprintf(log, ", \"%s\": ", part ? "sample" : "prompt");
        json_write_string(log, text, (int64_t)bytes);
        free(text);
    }
    rundir_log(log, "}");
    free(s->tokens);
}
