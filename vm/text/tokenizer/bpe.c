/* Byte-pair encoding. A word is a linked list of tokens, and a heap gives the next pair to merge: O(n log n). */
#include "vm/text/tokenizer/private.h"

typedef struct link {
    int32_t previous, next; /* -1 at the ends */
} link;

typedef struct word {
    const ms_table *merges;
    int32_t *ids; /* -1 once merged into the one before */
    link *links;
    uint64_t *heap; /* rank << 32 | position, least first. Each merge takes one and adds two */
    size_t queued;
} word;

static const ms_edge *merge_at(const word *w, int32_t at) {
    if (at < 0 || w->ids[at] < 0 || w->links[at].next < 0)
        return NULL;
    return ms_table_get(w->merges, w->ids[at], w->ids[w->links[at].next]);
}

static void offer(word *w, int32_t at) {
    const ms_edge *merge = merge_at(w, at);
    if (!merge)
        return;
    uint64_t key = (uint64_t)merge->link << 32 | (uint32_t)at;
    size_t i = w->queued++;
    for (; i > 0 && w->heap[(i - 1) / 2] > key; i = (i - 1) / 2)
        w->heap[i] = w->heap[(i - 1) / 2];
    w->heap[i] = key;
}

static uint64_t take(word *w) {
    uint64_t least = w->heap[0], moved = w->heap[--w->queued];
    size_t i = 0;
    for (size_t child = 1; child < w->queued; i = child, child = 2 * i + 1) {
        child += child + 1 < w->queued && w->heap[child + 1] < w->heap[child];
        if (moved <= w->heap[child])
            break;
        w->heap[i] = w->heap[child];
    }
    w->heap[i] = moved;
    return least;
}

/* Makes at most `most` merges, and returns how many ids are left. */
static size_t merge_all(word *w, int32_t count, size_t most) {
    for (int32_t i = 0; i < count; i++)
        w->links[i] = (link){i - 1, i + 1 < count ? i + 1 : -1};
    for (int32_t i = 0; i < count; i++)
        offer(w, i);
    while (w->queued > 0 && most > 0) {
        uint64_t key = take(w);
        int32_t at = (int32_t)(key & INT32_MAX);
        const ms_edge *merge = merge_at(w, at);
        if (!merge || (uint64_t)merge->link != key >> 32) /* the pair has changed since it was offered */
            continue;
        int32_t gone = w->links[at].next, next = w->links[gone].next;
        w->ids[at] = merge->id, w->ids[gone] = -1;
        w->links[at].next = next, most--;
        if (next >= 0)
            w->links[next].previous = at;
        offer(w, w->links[at].previous);
        offer(w, at);
    }
    size_t left = 0;
    for (int32_t at = 0; at >= 0; at = w->links[at].next)
        w->ids[left++] = w->ids[at];
    return left;
}

ms_status ms_merge(const ms_tokenizer *t, ms_ids *ids, size_t start, size_t fewest, ms_scratch *scratch,
                   ms_error *err) {
    size_t count = ids->count - start;
    if (count <= fewest)
        return MS_OK;
    if (count > INT32_MAX)
        return ms_fail(err, MS_EDATA, "a word has more than %d tokens; give the text in parts", INT32_MAX);
    MS_TRY(ms_scratch_fit(scratch, count * (2 * sizeof(uint64_t) + sizeof(link)), err));
    word w = {.merges = &t->merges, .ids = ids->data + start, .heap = scratch->data};
    w.links = (link *)(w.heap + 2 * count);
    ids->count = start + merge_all(&w, (int32_t)count, count - fewest);
    return MS_OK;
}

/* A token for each character. One that the vocabulary lacks is its bytes, or unknown, or else dropped. */
static ms_status spell(const ms_tokenizer *t, ms_slice text, ms_ids *out, ms_error *err) {
    bool pending = false; /* an unknown token, which the next may join */
    for (size_t at = 0, end; at < text.length; at = end) {
        end = at + ms_char_length(text.data[at]);
        ms_slice none = {"", 0}, prefix = at > 0 ? t->prefix : none, suffix = end == text.length ? t->suffix : none;
        ms_slice letter = ms_between(text, at, end);
        int32_t id = ms_trie_id(ms_walk(t, ms_walk(t, ms_walk(t, MS_ROOT, prefix), letter), suffix));
        if (id < 0 && ms_has_bytes(t, prefix) && ms_has_bytes(t, letter) && ms_has_bytes(t, suffix)) {
            MS_TRY(ms_put_bytes(t, prefix, out, err));
            MS_TRY(ms_put_bytes(t, letter, out, err));
            MS_TRY(ms_put_bytes(t, suffix, out, err));
            continue;
        }
        if (pending && (id >= 0 || !t->fuse_unknown))
            MS_TRY(ms_ids_put(out, t->unknown, err));
        if (id >= 0)
            MS_TRY(ms_ids_put(out, id, err));
        pending = id < 0 && t->unknown >= 0;
    }
    return pending ? ms_ids_put(out, t->unknown, err) : MS_OK;
}

static ms_status encode(const ms_tokenizer *t, ms_slice text, ms_scratch *scratch, ms_ids *out, ms_error *err) {
    int32_t whole = t->ignore_merges ? ms_trie_id(ms_walk(t, MS_ROOT, text)) : -1;
    if (whole >= 0)
        return ms_ids_put(out, whole, err);
    size_t start = out->count;
    MS_TRY(spell(t, text, out, err));
    return ms_merge(t, out, start, 1, scratch, err);
}

/* A merge is written "a b", or ["a", "b"] so that its tokens may hold spaces. */
static bool read_merge(const json_t *merge, ms_slice *a, ms_slice *b) {
    if (json_is_array(merge)) {
        *a = ms_json_text(json_array_get(merge, 0)), *b = ms_json_text(json_array_get(merge, 1));
        return json_array_size(merge) == 2 && a->data && b->data;
    }
    ms_slice both = ms_json_text(merge);
    const char *space = both.data ? memchr(both.data, ' ', both.length) : NULL;
    if (!space)
        return false;
    *a = ms_between(both, 0, (size_t)(space - both.data)), *b = ms_between(both, a->length + 1, both.length);
    return !memchr(b->data, ' ', b->length);
}

static ms_status add_merge(ms_tokenizer *t, const json_t *json, int32_t rank, ms_error *err) {
    ms_slice a, b;
    if (!read_merge(json, &a, &b))
        return ms_fail(err, MS_EDATA, "it must be two tokens");
    const ms_edge *first = ms_walk(t, MS_ROOT, a);
    ms_slice rest = ms_starts_with(b, t->prefix) ? ms_between(b, t->prefix.length, b.length) : b;
    int32_t left = ms_trie_id(first), right = ms_trie_id(ms_walk(t, MS_ROOT, b));
    int32_t joined = ms_trie_id(ms_walk(t, first, rest));
    if (left < 0 || right < 0 || joined < 0)
        return ms_fail(err, MS_EDATA, "'%.*s' and '%.*s', and their merged token, must all be in the vocabulary",
                       (int)a.length, a.data, (int)b.length, b.data);
    ms_edge *merge;
    MS_TRY(ms_table_put(&t->merges, left, right, &merge, err));
    merge->link = rank, merge->id = joined;
    return MS_OK;
}

ms_status ms_load_bpe(ms_tokenizer *t, json_t *json, ms_steps *steps, ms_error *err) {
    (void)steps;
    json_t *vocab, *merges, *merge;
    const char *unknown = NULL, *prefix = "", *suffix = "";
    int fuse = 0, fallback = 0, ignore = 0;
    double dropout = 0;
    MS_TRY(ms_unpack(json, err, "{so so s?s s?s s?s s?b s?b s?b s?F}", "vocab", &vocab, "merges", &merges, "unk_token",
                     &unknown, "continuing_subword_prefix", &prefix, "end_of_word_suffix", &suffix, "fuse_unk", &fuse,
                     "byte_fallback", &fallback, "ignore_merges", &ignore, "dropout", &dropout));
    if (dropout != 0)
        return ms_fail(err, MS_EINVAL, "dropout is not supported; set it to null");
    if (!json_is_array(merges))
        return ms_fail(err, MS_EDATA, "merges must be a list");
    t->model = encode, t->fuse_unknown = fuse, t->byte_fallback = fallback, t->ignore_merges = ignore;
    MS_TRY(ms_keep(t, ms_slice_of(prefix), &t->prefix, err));
    MS_TRY(ms_keep(t, ms_slice_of(suffix), &t->suffix, err));
    MS_TRY(ms_load_vocabulary(t, vocab, unknown, err));
    size_t rank;
    json_array_foreach(merges, rank, merge) {
        if (add_merge(t, merge, (int32_t)rank, err) != MS_OK)
            return ms_wrap(err, "merge %zu", rank + 1);
    }
    return MS_OK;
}
