// How the attention kernels find their heads, and the queries that see their keys.
#pragma once

#include "kernels.cuh"

// One head of a (tokens, heads, head_size) tensor, as a matrix whose rows are `pitch` apart.
template <class T>
struct Head {
    T* start;
    int pitch;
    DEVICE T* operator[](int token) const {
        return start + (int64_t)token * pitch;
    }
};

// In q, out, or the gradient of either.
template <class T>
DEVICE Head<T> query_head(T* tensor, const AttentionShape& s, int head) {
    return {tensor + head * s.head_size, s.heads * s.head_size};
}

// In kv or its gradient.
template <class T>
DEVICE Head<T> key_head(T* kv, const AttentionShape& s, int kv_head) {
    return {kv + kv_head * s.head_size, s.kv_heads * s.head_size};
}

template <class T>
DEVICE Head<T> value_head(T* kv, const AttentionShape& s, int kv_head) {
    return key_head(kv + s.tokens * s.kv_heads * s.head_size, s, kv_head);
}

DEVICE int kv_head_of(const AttentionShape& s, int head) {
    return (s.first_head + head) / s.group;
}

struct Span {
    int first, end;
    DEVICE bool has(int i) const {
        return i >= first && i < end;
    }
};

DEVICE Span query_heads_of(const AttentionShape& s, int kv_head) {
    const int first = kv_head * s.group - s.first_head;
    return {max(first, 0), min(first + s.group, s.heads)};
}

// Neither end of the ranges ever decreases. So the keys that any of a run of queries sees lie
// between the first one's start and the last one's end,
DEVICE Span keys_of(KeyRanges ranges, Span queries) {
    return {ranges.first[queries.first], ranges.end[queries.end - 1]};
}

// and the queries that see any of a run of keys are a run too, which bisection finds.
DEVICE Span queries_of(KeyRanges ranges, Span keys, Span among) {
    const auto first_above = [&](const int32_t* sorted, int value) {
        Span s = among;
        while (s.first < s.end) {
            const int middle = s.first + (s.end - s.first) / 2;
            s = sorted[middle] > value ? Span{s.first, middle} : Span{middle + 1, s.end};
        }
        return s.first;
    };
    return {first_above(ranges.end, keys.first), first_above(ranges.first, keys.end - 1)};
}
