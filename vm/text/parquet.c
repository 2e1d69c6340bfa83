#include "vm/text/parquet.h"

#include "vm/base/beside.h"
#include "vm/text/arrow_json.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The library comes with no header, so these declarations hold for one version. scripts/packaging/parquet.mk reads it.
 */
#define CARQUET_VERSION "0.7.2"
#define FOLDER "moonshard-parquet"

typedef struct carquet_error {
    int code;
    char message[256];
    int64_t context[5];
} carquet_error;

typedef struct carquet_options {
    bool use_mmap, verify_checksums;
    size_t buffer_size;
    int32_t num_threads;
} carquet_options;

typedef struct carquet {
    const char *(*version)(void);
    const char *(*status_string)(int code);
    void (*reader_options_init)(carquet_options *options);
    void *(*reader_open)(const char *path, const carquet_options *options, carquet_error *error);
    void (*reader_close)(void *reader);
    int64_t (*reader_num_rows)(const void *reader);
    int32_t (*reader_num_row_groups)(const void *reader);
    int (*reader_read_arrow)(void *reader, int32_t group, ms_arrow_schema *, ms_arrow_array *, carquet_error *error);
    const void *(*reader_schema)(const void *reader);
    const void *(*schema_get_element)(const void *schema, int32_t index); /* depth first; NULL after the last */
    bool (*schema_node_is_leaf)(const void *node);
    const int *(*schema_node_logical_type)(const void *node); /* may be NULL */
} carquet;

enum { CARQUET_LOGICAL_JSON = 11 };

struct ms_parquet {
    carquet api;
    void *reader;
    int32_t groups_read;
    int64_t rows_read, row; /* in the file, and in `table` */
    ms_arrow_schema schema;
    ms_arrow_array table;
    FILE *out; /* writes to `line` */
    char *line;
    size_t length;
};

static ms_status find_library(char path[PATH_MAX], ms_error *err) {
    const char *chosen = getenv("MOONSHARD_PARQUET_LIBRARY");
    if (chosen && chosen[0]) {
        snprintf(path, PATH_MAX, "%s", chosen);
        return MS_OK;
    }
    char folder[PATH_MAX];
    if (!ms_path_beside_code(FOLDER, folder) || !ms_path_beside_code(FOLDER "/carquet/libcarquet.so", path))
        return ms_fail(err, MS_EIO, "cannot tell where Moonshard is installed; set MOONSHARD_PARQUET_LIBRARY");
    if (access(path, F_OK) != 0)
        return ms_fail(err, MS_EIO,
                       "reading Parquet needs the library carquet, which is not installed; run `make parquet` in "
                       "Moonshard's source, or `python3 -m pip install --no-deps --target \"%s\" carquet==%s`",
                       folder, CARQUET_VERSION);
    return MS_OK;
}

/* It is never unloaded, since it keeps state for each thread. */
static ms_status load(carquet *api, ms_error *err) {
    char path[PATH_MAX];
    MS_TRY(find_library(path, err));
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ms_fail(err, MS_EIO, "cannot load carquet, which reads Parquet (%s); `make parquet` fetches it",
                       dlerror());
#define BIND(name) (*(void **)&api->name = dlsym(library, "carquet_" #name))
    if (BIND(version) && strcmp(api->version(), CARQUET_VERSION) == 0 && BIND(status_string) &&
        BIND(reader_options_init) && BIND(reader_open) && BIND(reader_close) && BIND(reader_num_rows) &&
        BIND(reader_num_row_groups) && BIND(reader_read_arrow) && BIND(reader_schema) && BIND(schema_get_element) &&
        BIND(schema_node_is_leaf) && BIND(schema_node_logical_type))
        return MS_OK;
#undef BIND
    return ms_fail(err, MS_EIO, "'%s' is not carquet %s, which reads Parquet; `make parquet` fetches that version",
                   path, CARQUET_VERSION);
}

static ms_status unreadable(const char *why, ms_error *err) {
    return ms_fail(err, MS_EDATA,
                   "the Parquet file is damaged, or uses an unsupported feature (%.255s); download it again, or save "
                   "it as JSON Lines",
                   why);
}

static ms_status refused(const ms_parquet *p, int code, const carquet_error *error, ms_error *err) {
    return unreadable(error->message[0] ? error->message : p->api.status_string(code), err);
}

static ms_status start(ms_parquet *p, const char *path, ms_error *err) {
    MS_TRY(load(&p->api, err));
    if (!(p->out = open_memstream(&p->line, &p->length)))
        return ms_no_memory(err);
    carquet_options options;
    p->api.reader_options_init(&options);
    options.use_mmap = false;
    options.verify_checksums = true;
    options.num_threads = 1;
    carquet_error error = {0};
    p->reader = p->api.reader_open(path, &options, &error);
    return p->reader ? MS_OK : refused(p, error.code, &error, err);
}

ms_status ms_parquet_open(const char *path, ms_parquet **out, ms_error *err) {
    ms_parquet *p = calloc(1, sizeof *p);
    ms_status status = p ? start(p, path, err) : ms_no_memory(err);
    if (status == MS_OK)
        *out = p;
    else
        ms_parquet_close(p);
    return status;
}

static void release_group(ms_parquet *p) {
    if (p->table.release)
        p->table.release(&p->table);
    if (p->schema.release)
        p->schema.release(&p->schema);
    p->table = (ms_arrow_array){0};
    p->row = 0;
}

void ms_parquet_close(ms_parquet *p) {
    if (!p)
        return;
    release_group(p);
    if (p->reader)
        p->api.reader_close(p->reader);
    if (p->out)
        fclose(p->out);
    free(p->line);
    free(p);
}

/* carquet gives a column of JSON as plain strings. Arrow's leaves are in the order of the file's, of which *element is
 * the next to look at. */
static void mark_json(const ms_parquet *p, ms_arrow_schema *schema, int32_t *element) {
    for (int64_t i = 0; i < schema->n_children; i++)
        mark_json(p, schema->children[i], element);
    if (schema->format[0] == '+')
        return;
    const void *node;
    do
        node = p->api.schema_get_element(p->api.reader_schema(p->reader), (*element)++);
    while (node && !p->api.schema_node_is_leaf(node));
    const int *type = node ? p->api.schema_node_logical_type(node) : NULL;
    if (type && *type == CARQUET_LOGICAL_JSON)
        schema->flags |= MS_ARROW_HOLDS_JSON;
}

static ms_status read_group(ms_parquet *p, ms_error *err) {
    release_group(p);
    ms_arrow_schema schema = {0};
    ms_arrow_array table = {0};
    carquet_error error = {0};
    int code = p->api.reader_read_arrow(p->reader, p->groups_read++, &schema, &table, &error);
    if (code != 0)
        return refused(p, code, &error, err);
    p->schema = schema;
    p->table = table;
    mark_json(p, &p->schema, &(int32_t){1});
    return MS_OK;
}

ms_status ms_parquet_next(ms_parquet *p, const char **line, size_t *length, ms_error *err) {
    *line = "";
    *length = 0;
    while (p->row >= p->table.length && p->groups_read < p->api.reader_num_row_groups(p->reader))
        MS_TRY(read_group(p, err));
    if (p->row >= p->table.length)
        return p->rows_read == p->api.reader_num_rows(p->reader) ? MS_OK : unreadable("rows are missing", err);
    rewind(p->out);
    ms_error why;
    if (ms_arrow_write_row(&p->schema, &p->table, p->row++, p->out, &why) != MS_OK)
        return unreadable(why.message, err);
    if (putc('\n', p->out) == EOF || fflush(p->out) != 0 || ferror(p->out))
        return ms_no_memory(err);
    p->rows_read++;
    *line = p->line;
    *length = p->length;
    return MS_OK;
}

double ms_parquet_share(const ms_parquet *p) {
    int64_t rows = p->api.reader_num_rows(p->reader);
    return p->rows_read < rows ? (double)p->rows_read / (double)rows : 1;
}
