"""Calls every function of a kernel that was built with sanitizers, on ragged shapes of random bytes."""

import itertools
import random

import _compiled as kernel

SIZES = {"F32": 4, "BF16": 2, "F16": 2}


def make_buffer(count, size=4):
    """At an odd address. A bytearray ends in one spare byte, so any value past its end is noticed."""
    return memoryview(bytearray(random.randbytes(count * size + 1)))[1:]


random.seed(0)
for name in kernel.list_instruction_sets():
    kernel.select_instruction_set(name)
    for (one, first), (other, second) in itertools.product(SIZES.items(), repeat=2):
        for rows, rank, columns in [(0, 1, 5), (1, 1, 1), (3, 2, 7), (5, 3, 64), (7, 17, 65), (33, 2, 131)]:
            count = rows * columns
            source, out = make_buffer(count, first), make_buffer(count, second)
            left, right = make_buffer(rows * rank), make_buffer(rank * columns)
            for draws in (None, (2**32 - 3, 7)):
                kernel.convert(source, one, out, other, draws)
                kernel.add_product(source, one, left, right, rank, out, other, draws)
                kernel.add_product(source, one, left, right, rank, source, one, draws)
            kernel.rescale_rows(make_buffer(count), make_buffer(rows))
            kernel.audit(make_buffer(count), make_buffer(count), source, one, other)
            kernel.compare(source, one, out, other, 0.1, 0.1)
            kernel.find_largest(make_buffer(count), make_buffer(rows))
            kernel.encode(make_buffer(count), make_buffer(rows), make_buffer(count, 1))
            kernel.encode(make_buffer(2 * count), make_buffer(rows), make_buffer(count, 1), make_buffer(15))
            for high in (-1, 0x3F80):
                kernel.count_magnitudes(make_buffer(count), high, bytearray(8 << 16))
            kernel.elect_signs(*map(make_buffer, (rank * count, rank, rank, count)))
            kernel.decode(make_buffer(count, 1), None, make_buffer(rows), columns, out, other)
            for fields, block in ((1, 5), (2, 6), (2, 64)):
                codes, table = make_buffer(count, 1), make_buffer(256 * fields)
                scales = make_buffer(-(-count * fields // block))
                kernel.decode(codes, table, scales, block, make_buffer(count * fields, second), other)
    blocks = {"Q8_0": (34, 32), "Q4_0": (18, 32), "Q4_K": (144, 256), "Q5_K": (176, 256), "Q6_K": (210, 256)}
    for (code, (size, values)), count in itertools.product(blocks.items(), (0, 1, 3)):
        kernel.decode_ggml(make_buffer(count, size), code, make_buffer(count * values))
    print(name)
