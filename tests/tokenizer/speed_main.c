/* tokenizer_speed TOKENIZER.json CORPUS: the seconds, at best, that OpenMP's threads take to encode the documents of a
 * corpus, which NULs separate, and the number of ids. Each try starts with empty caches. */
#include "vm/files/file.h"
#include "vm/files/json.h"
#include "vm/text/tokenizer/tokenizer.h"

#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void must(ms_status status, const ms_error *err) {
    if (status != MS_OK) {
        fprintf(stderr, "%s\n", err->message);
        exit(1);
    }
}

static size_t encode_all(const ms_tokenizer *tokenizer, const char *corpus, size_t length) {
    size_t total = 0;
#pragma omp parallel reduction(+ : total)
    {
        ms_error err;
        ms_encoder *encoder = NULL;
        ms_ids ids = {0};
        must(ms_encoder_new(tokenizer, &encoder, &err), &err);
        for (size_t at = 0, i = 0, size; at < length; at += size + 1, i++) {
            size = strnlen(corpus + at, length - at);
            if ((int)(i % (size_t)omp_get_num_threads()) == omp_get_thread_num())
                must(ms_encode(encoder, corpus + at, size, (ms_encode_options){0}, &ids, &err), &err);
        }
        total += ids.count;
        free(ids.data);
        ms_encoder_free(encoder);
    }
    return total;
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    ms_error err;
    ms_tokenizer *tokenizer = NULL;
    char *json = NULL, *corpus = NULL;
    size_t length = 0, total = 0;
    must(ms_read_file(argv[1], MS_MAX_TEXT, &json, &length, &err), &err);
    json_t *root = NULL;
    must(ms_json_parse(json, length, 0, argv[1], &root, &err), &err);
    must(ms_tokenizer_load(root, argv[1], &tokenizer, &err), &err);
    json_decref(root);
    must(ms_read_file(argv[2], MS_MAX_TEXT, &corpus, &length, &err), &err);
    double best = INFINITY;
    for (int i = 0; i < 3; i++) {
        double start = omp_get_wtime();
        total = encode_all(tokenizer, corpus, length);
        best = fmin(best, omp_get_wtime() - start);
    }
    printf("%g %zu\n", best, total);
    ms_tokenizer_free(tokenizer);
    free(json);
    free(corpus);
    return 0;
}
