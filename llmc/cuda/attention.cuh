// What the two implementations of attention share: plain.cu, and for bf16 flash/.
#pragma once

#include "kernels.cuh"

// A (tokens, heads, size) tensor. x.head(h)[t] is the row of token t in head h.
template <class T>
struct Heads {
    T* start;
    int pitch, size;
    DEVICE Heads head(int h) const {
        return {start + (unsigned)(h * size), pitch, size};
    }
    DEVICE T* operator[](int token) const {
        return start + (uint64_t)(unsigned)token * (unsigned)pitch;
    }
};

// [first, end). `has` needs end >= first.
struct Span {
    int first, end;
    DEVICE bool has(int i) const {
        return (unsigned)(i - first) < (unsigned)(end - first);
    }
    DEVICE bool covers(int i, int count) const {
        return min(i - first, end - i - count) >= 0;
    }
};

// The arguments of attention_forward or attention_backward, as a kernel takes them.
struct Attention {
    int tokens, heads, kv_heads, size, group, first_head;
    float scale, scale_log2;  // of the scores: 1 / sqrt(size), and that times log2(e), for exp2
    KeyRanges ranges;
    Heads<const floatX> q, k, v, dout;
    Heads<float> out, dq, dk, dv;
    Heads<float> lse;  // these two have size 1
    Heads<const float> delta;

    DEVICE int kv_head_of(int head) const {
        return (first_head + head) / group;
    }
    DEVICE Span query_heads_of(int kv_head) const {
        const int first = kv_head * group - first_head;
        return {max(first, 0), min(first + group, heads)};
    }
};

Attention forward_problem(float* out, float* lse, const floatX* q, const floatX* kv,
                          KeyRanges ranges, const AttentionShape* shape);
Attention backward_problem(float* dq, float* dkv, const floatX* dout, const float* delta,
                           const float* lse, const floatX* q, const floatX* kv, KeyRanges ranges,
                           const AttentionShape* shape);

void plain_forward(const Attention& a);
void plain_backward(const Attention& a);
void flash_forward(const Attention& a);
void flash_backward(const Attention& a);

// Neither end of the ranges ever decreases. So the keys that any of a run of queries sees lie
// between the first one's start and the last one's end,
DEVICE Span keys_of(KeyRanges ranges, Span queries) {
    return {ranges.first[queries.first], ranges.end[queries.end - 1]};
}

// and the queries that see any of a run of keys are a run too. Even lanes find its start by
// bisection, and odd lanes its end.
DEVICE Span queries_of(KeyRanges ranges, Span keys, Span among) {
    const int32_t* sorted = lane_id() % 2 ? ranges.first : ranges.end;
    const int key = lane_id() % 2 ? keys.end - 1 : keys.first;
    while (among.first < among.end) {
        const int middle = among.first + (among.end - among.first) / 2;
        among = sorted[middle] > key ? Span{among.first, middle} : Span{middle + 1, among.end};
    }
    return {__shfl_sync(ALL_LANES, among.first, 0), __shfl_sync(ALL_LANES, among.first, 1)};
}
