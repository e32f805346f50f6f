/* The Python module: it checks the buffers, releases the GIL, and calls the loops. See _compiled.pyi. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static const Loops *supported[3];
static int supported_count;
static const Loops *selected;

/* A contiguous buffer, which is released when its variable goes out of scope. */
#define BUFFER(NAME) Py_buffer NAME __attribute__((cleanup(PyBuffer_Release))) = {0}

static PyObject *refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

static int parse_type(PyObject *code, void *type) {
    static const char *const codes[] = {[FLOAT32] = "F32", [BFLOAT16] = "BF16", [FLOAT16] = "F16"};
    for (int index = 0; index < 3 && PyUnicode_Check(code); index++) {
        if (PyUnicode_CompareWithASCIIString(code, codes[index]) == 0) {
            *(Type *)type = (Type)index;
            return 1;
        }
    }
    refuse("the type must be F32, BF16 or F16");
    return 0;
}

static int parse_draws(PyObject *pair, void *result) {
    Draws *draws = result;
    *draws = (Draws){.enabled = pair != Py_None};
    return !draws->enabled || PyArg_Parse(pair, "(II)", &draws->counter, &draws->key);
}

static size_t count_values(const Py_buffer *buffer, Type type) { return (size_t)buffer->len / size_of(type); }

static bool holds(const Py_buffer *buffer, Type type, size_t rows, size_t columns) {
    size_t count;
    return !__builtin_mul_overflow(rows, columns, &count) && (size_t)buffer->len % size_of(type) == 0
        && count == count_values(buffer, type);
}

static PyObject *convert(PyObject *module, PyObject *arguments) {
    BUFFER(source);
    BUFFER(out);
    Type from, to;
    Draws draws;
    if (!PyArg_ParseTuple(
            arguments, "y*O&w*O&O&", &source, parse_type, &from, &out, parse_type, &to, parse_draws, &draws
        )) {
        return NULL;
    }
    size_t count = count_values(&source, from);
    if (!holds(&source, from, 1, count) || !holds(&out, to, 1, count)) return refuse("the sizes differ");
    const Loops *loops = selected;
    bool is_finite;
    Py_BEGIN_ALLOW_THREADS
    is_finite = loops->convert((Values){source.buf, from}, (Values){out.buf, to}, count, draws);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_finite);
}

static PyObject *add_product(PyObject *module, PyObject *arguments) {
    BUFFER(source);
    BUFFER(left);
    BUFFER(right);
    BUFFER(out);
    Type from, to;
    Py_ssize_t rank;
    Draws draws;
    if (!PyArg_ParseTuple(
            arguments, "y*O&y*y*nw*O&O&", &source, parse_type, &from, &left, &right, &rank, &out, parse_type,
            &to, parse_draws, &draws
        )) {
        return NULL;
    }
    if (rank < 1) return refuse("the rank must be 1 or more");
    size_t rows = count_values(&left, FLOAT32) / rank, columns = count_values(&right, FLOAT32) / rank;
    if (!holds(&left, FLOAT32, rows, rank) || !holds(&right, FLOAT32, rank, columns)
        || !holds(&source, from, rows, columns) || !holds(&out, to, rows, columns)) {
        return refuse("the sizes of the factors and the tile do not agree");
    }
    if (!rows || !columns) Py_RETURN_TRUE;
    void *panel;
    size_t panel_bytes, panel_rows = rank > LEAST_PANEL_ROWS ? rank : LEAST_PANEL_ROWS;
    if (__builtin_mul_overflow(panel_rows, sizeof(float[WIDEST_PANEL]), &panel_bytes)
        || posix_memalign(&panel, LARGEST_VECTOR_BYTES, panel_bytes)) {
        return PyErr_NoMemory();
    }
    Product product = {left.buf, right.buf, rows, rank, columns, panel, panel_bytes / sizeof(float)};
    const Loops *loops = selected;
    bool is_finite;
    Py_BEGIN_ALLOW_THREADS
    is_finite = loops->add_product((Values){source.buf, from}, (Values){out.buf, to}, product, draws);
    Py_END_ALLOW_THREADS
    free(panel);
    return PyBool_FromLong(is_finite);
}

static PyObject *rescale_rows(PyObject *module, PyObject *arguments) {
    BUFFER(tile);
    BUFFER(lengths);
    if (!PyArg_ParseTuple(arguments, "w*y*", &tile, &lengths)) return NULL;
    size_t rows = count_values(&lengths, FLOAT32), columns = rows ? count_values(&tile, FLOAT32) / rows : 0;
    if (!holds(&lengths, FLOAT32, rows, 1) || !holds(&tile, FLOAT32, rows, columns)) {
        return refuse("there must be one length for each row");
    }
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->rescale_rows(tile.buf, lengths.buf, rows, columns);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *decode(PyObject *module, PyObject *arguments) {
    BUFFER(codes);
    BUFFER(table);
    BUFFER(scales);
    BUFFER(out);
    Py_ssize_t block;
    Type to;
    if (!PyArg_ParseTuple(arguments, "y*z*y*nw*O&", &codes, &table, &scales, &block, &out, parse_type, &to)) {
        return NULL;
    }
    size_t fields = table.buf ? count_values(&table, FLOAT32) / 256 : 1, count = count_values(&out, to);
    if ((fields != 1 && fields != 2) || (table.buf && !holds(&table, FLOAT32, 256, fields))) {
        return refuse("the table must have one or two values for each byte");
    }
    if (block < 1 || block % fields || !holds(&out, to, codes.len, fields)
        || !holds(&scales, FLOAT32, 1, (count + block - 1) / block)) {
        return refuse("the sizes of the codes, the scales and the output do not agree");
    }
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->decode((Blocks){codes.buf, table.buf, scales.buf, fields, block}, (Values){out.buf, to}, count);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *decode_ggml(PyObject *module, PyObject *arguments) {
    BUFFER(blocks);
    BUFFER(out);
    const char *code;
    if (!PyArg_ParseTuple(arguments, "y*sw*", &blocks, &code, &out)) return NULL;
    GgmlType type = 0;
    while (type < GGML_TYPES && strcmp(code, describe_block(type).code)) type++;
    if (type == GGML_TYPES) return refuse("the kernel does not decode that type");
    GgmlBlock block = describe_block(type);
    size_t count = blocks.len / block.bytes;
    if (blocks.len % block.bytes || !holds(&out, FLOAT32, count, block.values)) {
        return refuse("the sizes of the blocks and the output do not agree");
    }
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->decode_ggml(blocks.buf, type, out.buf, count);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *audit(PyObject *module, PyObject *arguments) {
    BUFFER(before);
    BUFFER(exact);
    BUFFER(stored);
    Type type, grid;
    if (!PyArg_ParseTuple(
            arguments, "y*y*y*O&O&", &before, &exact, &stored, parse_type, &type, parse_type, &grid
        )) {
        return NULL;
    }
    size_t count = count_values(&stored, type);
    if (!holds(&before, FLOAT32, 1, count) || !holds(&exact, FLOAT32, 1, count)
        || !holds(&stored, type, 1, count)) {
        return refuse("the sizes differ");
    }
    double sums[AUDIT_SUMS] = {0};
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->audit(before.buf, exact.buf, (Values){stored.buf, type}, grid, count, sums);
    Py_END_ALLOW_THREADS
    return Py_BuildValue(
        "dddddddddd", sums[SEEN], sums[IF_ONCE], sums[IF_TWICE], sums[SIZE], sums[DISTANCE], sums[ROUNDING],
        sums[MOVED], sums[BIAS], sums[BIAS_VARIANCE], sums[STRAYED]
    );
}

static PyObject *compare(PyObject *module, PyObject *arguments) {
    BUFFER(first);
    BUFFER(second);
    Type one, other;
    float atol, rtol;
    if (!PyArg_ParseTuple(
            arguments, "y*O&y*O&ff", &first, parse_type, &one, &second, parse_type, &other, &atol, &rtol
        )) {
        return NULL;
    }
    size_t count = count_values(&first, one);
    if (!holds(&first, one, 1, count) || !holds(&second, other, 1, count)) return refuse("the sizes differ");
    const Loops *loops = selected;
    Distance found;
    Py_BEGIN_ALLOW_THREADS
    found = loops->compare((Values){first.buf, one}, (Values){second.buf, other}, count, atol, rtol);
    Py_END_ALLOW_THREADS
    return Py_BuildValue(
        "ddddO", found.largest, found.gap_squares, found.first_squares, found.second_squares,
        found.is_within ? Py_True : Py_False
    );
}

static PyObject *find_largest(PyObject *module, PyObject *arguments) {
    BUFFER(values);
    BUFFER(out);
    if (!PyArg_ParseTuple(arguments, "y*w*", &values, &out)) return NULL;
    size_t count = count_values(&out, FLOAT32), block = count ? count_values(&values, FLOAT32) / count : 0;
    if (!holds(&out, FLOAT32, count, 1) || !holds(&values, FLOAT32, count, block)) {
        return refuse("there must be one output for each block");
    }
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->find_largest(values.buf, block, out.buf, count);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *encode(PyObject *module, PyObject *arguments) {
    BUFFER(values);
    BUFFER(factors);
    BUFFER(out);
    BUFFER(bounds);
    if (!PyArg_ParseTuple(arguments, "y*y*w*|y*", &values, &factors, &out, &bounds)) return NULL;
    size_t count = count_values(&values, FLOAT32), blocks = count_values(&factors, FLOAT32);
    size_t block = blocks ? count / blocks : 0, fields = bounds.obj ? 2 : 1;
    if (!holds(&factors, FLOAT32, blocks, 1) || !holds(&values, FLOAT32, blocks, block) || block % fields
        || (size_t)out.len != count / fields) {
        return refuse("the sizes of the values, the factors and the output do not agree");
    }
    if (bounds.obj && !holds(&bounds, FLOAT32, 1, BOUNDS)) return refuse("there must be 15 bounds");
    Levels levels = {{{0}}};
    for (int bit = 0; bounds.obj && bit < CODE_BITS; bit++) {
        for (int above = 0; above < 1 << bit; above++) {
            int place = ((2 * above + 1) << (CODE_BITS - 1 - bit)) - 1;
            memcpy(&levels.bounds[bit][above], (char *)bounds.buf + 4 * place, 4);
        }
    }
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->encode(values.buf, factors.buf, block, bounds.obj ? &levels : NULL, out.buf, count);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *count_magnitudes(PyObject *module, PyObject *arguments) {
    BUFFER(values);
    BUFFER(counts);
    int high;
    if (!PyArg_ParseTuple(arguments, "y*iw*", &values, &high, &counts)) return NULL;
    size_t count = count_values(&values, FLOAT32);
    if (!holds(&values, FLOAT32, 1, count) || counts.len != 8 << 16) {
        return refuse("there must be 65,536 counts of 64 bits");
    }
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->count_magnitudes(values.buf, count, high, counts.buf);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *elect_signs(PyObject *module, PyObject *arguments) {
    BUFFER(parts);
    BUFFER(floors);
    BUFFER(weights);
    BUFFER(out);
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*", &parts, &floors, &weights, &out)) return NULL;
    size_t count = count_values(&out, FLOAT32);
    Voters voters = {parts.buf, floors.buf, weights.buf, count_values(&floors, FLOAT32)};
    if (!holds(&out, FLOAT32, 1, count) || !holds(&parts, FLOAT32, voters.count, count)
        || !holds(&floors, FLOAT32, voters.count, 1) || !holds(&weights, FLOAT32, voters.count, 1)) {
        return refuse("there must be one floor and one weight for each part");
    }
    const Loops *loops = selected;
    Py_BEGIN_ALLOW_THREADS
    loops->elect_signs(voters, out.buf, count);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *list_instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(supported_count);
    for (int index = 0; names && index < supported_count; index++) {
        PyObject *name = PyUnicode_FromString(supported[index]->name);
        if (!name || PyList_SetItem(names, index, name)) Py_CLEAR(names);
    }
    return names;
}

static PyObject *select_instruction_set(PyObject *module, PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name)) return NULL;
    for (int index = 0; index < supported_count; index++) {
        if (strcmp(name, supported[index]->name) == 0) {
            selected = supported[index];
            Py_RETURN_NONE;
        }
    }
    return refuse("this processor lacks that instruction set");
}

static PyMethodDef methods[] = {
    {"convert", convert, METH_VARARGS, NULL},
    {"add_product", add_product, METH_VARARGS, NULL},
    {"rescale_rows", rescale_rows, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"decode_ggml", decode_ggml, METH_VARARGS, NULL},
    {"audit", audit, METH_VARARGS, NULL},
    {"compare", compare, METH_VARARGS, NULL},
    {"find_largest", find_largest, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"count_magnitudes", count_magnitudes, METH_VARARGS, NULL},
    {"elect_signs", elect_signs, METH_VARARGS, NULL},
    {"list_instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"select_instruction_set", select_instruction_set, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_size = -1, .m_methods = methods
};

PyMODINIT_FUNC PyInit__compiled(void) {
    supported_count = 0;
#ifdef __x86_64__
    /* Every processor that has these two also has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")
            && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
            supported[supported_count++] = &avx512_loops;
        }
        supported[supported_count++] = &avx2_loops;
    }
#endif
    supported[supported_count++] = &portable_loops;
    selected = supported[0];
    return PyModule_Create(&definition);
}
