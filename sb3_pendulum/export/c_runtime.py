"""The macros and functions that generated C calls. A source contains only those that it uses."""

import re

import numpy as np

from sb3_pendulum.export.c_statements import format_float

#: The floating-point `sum_row` takes a multiple of this many inputs.
BLOCK_SIZE = 8
#: A fixed-point activation has this many fractional bits, and a magnitude of at most 1.
FRACTION_BITS = 14
#: An AVR object is below 32 kB, and `pgm_read_float` addresses 64 kB, which is enough for two sources of this size.
_MAX_AVR_TABLE_BYTES = 32_000
_VALUES_PER_LINE = 8
_SINE_SAMPLES = np.sin(np.linspace(0, 2 * np.pi, 257))
_TANH_ARGUMENTS = np.linspace(-8, 8, 513)
_TANH_SAMPLES = np.tanh(_TANH_ARGUMENTS)


def format_table(name: str, values: np.ndarray) -> str:
    """Return the definition of a flat constant array in flash, of int16_t if `values` are int16 and else of float."""
    c_type = "int16_t" if values.dtype == np.int16 else "float"
    texts = [format_float(value) if c_type == "float" else str(value) for value in values.ravel().tolist()]
    rows = (", ".join(texts[start : start + _VALUES_PER_LINE]) for start in range(0, len(texts), _VALUES_PER_LINE))
    return f"static const {c_type} {name}[{len(texts)}] IN_FLASH = {{\n    {',\n    '.join(rows)}\n}};\n\n"


_PREAMBLE = """\
#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "This file checks its inputs for NaN: compile it with -fno-finite-math-only, or without -ffast-math."
#endif

#include <math.h>
#include <stdint.h>
#include <string.h>

/* If this is 1, networks and sines use 16-bit fixed point, which is faster on a processor without an FPU. */
#ifndef PENDULUM_FIXED_POINT
#ifdef __AVR__
#define PENDULUM_FIXED_POINT 1
#else
#define PENDULUM_FIXED_POINT 0
#endif
#endif

#ifdef __AVR__
#if {table_bytes} > {max_bytes}
#error "The constants are too large for an AVR, which allows {max_bytes} bytes: use a 32-bit board or a smaller policy."
#endif
#include <avr/pgmspace.h>
#define IN_FLASH PROGMEM
#define READ_FLOAT(element) pgm_read_float(&(element))
#define READ_INT16(element) ((int16_t)pgm_read_word(&(element)))
#else
#define IN_FLASH
#define READ_FLOAT(element) (element)
#define READ_INT16(element) (element)
#endif

#if defined(__GNUC__) && defined(__FP_FAST_FMAF)
#define MULTIPLY_ADD(a, b, c) __builtin_fmaf(a, b, c)
#define MULTIPLY_SUB(a, b, c) __builtin_fmaf(-(a), b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((c) + (a) * (b))
#define MULTIPLY_SUB(a, b, c) ((c) - (a) * (b))
#endif

"""

_ARM_PRODUCTS = "\n".join(f'                "vfma.f32 %0, s{i}, s{i + BLOCK_SIZE}\\n\\t"' for i in range(BLOCK_SIZE))

#: The source of each definition, by the pattern of the names that it defines. Each may use those above it.
_DEFINITIONS = {
    "get_bits": """\
static inline uint32_t get_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}
""",
    "IS_GREATER|IS_LESS": """\
/* Comparisons with a constant. Without an FPU, those of the bits are faster, and are also false for NaN. */
#if PENDULUM_FIXED_POINT
#define SIGN_BIT ((uint32_t)0x80000000)
#define INFINITY_BITS ((uint32_t)0x7F800000)
#define EXCEEDS_BITS(x, magnitude, is_negative) \\
    ((is_negative) ? (x) < SIGN_BIT + (magnitude) && (x) - INFINITY_BITS - 1 >= SIGN_BIT - INFINITY_BITS - 1 \\
                   : (x) - (magnitude) - 1 < INFINITY_BITS - (magnitude))
#define IS_GREATER(x, c) EXCEEDS_BITS(get_bits(x), get_bits(c) & ~SIGN_BIT, (c) < 0.0f)
#define IS_LESS(x, c) EXCEEDS_BITS(get_bits(x) ^ SIGN_BIT, get_bits(c) & ~SIGN_BIT, (c) > 0.0f)
#else
#define IS_GREATER(x, c) ((x) > (c))
#define IS_LESS(x, c) ((x) < (c))
#endif
""",
    "clamp_index": """\
/* NaN gives 0. */
static inline int clamp_index(float index, int length) {
    return index > 0.0f ? (index < (float)length ? (int)index : length - 1) : 0;
}
""",
    "round_to_even": """\
/* Adding 2^23 rounds to an integer, which is then in the low bits. */
static inline float round_to_even(float x) {
    if (!(fabsf(x) < 8388608.0f)) return x;
    const float magnitude = (float)(get_bits(fabsf(x) + 8388608.0f) - get_bits(8388608.0f));
    return x < 0.0f ? -magnitude : magnitude;
}
""",
    "compute_asinh": """\
/* avr-libc has no asinhf. */
static inline float compute_asinh(float x) {
    const float a = fabsf(x), y = a < 1e9f ? logf(a + sqrtf(a * a + 1.0f)) : logf(a) + 0.6931472f;
    return x < 0.0f ? -y : y;
}
""",
    "compute_sin|compute_cos": f"""\
#if PENDULUM_FIXED_POINT
/* One turn of the sine, times 16384. The interpolation has an error below 3e-4. */
{format_table("sine_table", np.rint(_SINE_SAMPLES * 2**14).astype(np.int16))}\
#define compute_sin(x) compute_sinusoid(x, 0)
#define compute_cos(x) compute_sinusoid(x, 16384)
static float compute_sinusoid(float x, uint16_t phase) {{
    if (!(fabsf(x) < 2e5f)) return 0.0f;
    /* A turn is 65536, so the index is in the high byte. */
    const uint16_t angle = (uint16_t)((uint32_t)(int32_t)(x * 10430.378f) + phase);
    const int16_t *const entry = sine_table + (angle >> 8);
    const int16_t y = READ_INT16(entry[0]);
    return (float)((int32_t)y * 256 + (int32_t)(READ_INT16(entry[1]) - y) * (angle & 255)) * (1.0f / 4194304.0f);
}}
#else
/* The polynomials have an error below 1e-6 for |x| up to 20,000, and below the resolution of x up to 1e6. */
#define compute_sin(x) compute_sinusoid(x, 0)
#define compute_cos(x) compute_sinusoid(x, 1)
static inline float compute_sinusoid(float x, int is_cos) {{
    /* x = k pi + r. Pi is split into three terms, so that the first two products are exact. */
    const uint32_t bits = get_bits(MULTIPLY_ADD(x, 0.31830987f, 12582912.0f));
    const float k = (float)((int32_t)(bits & 0x7FFFFF) - 0x400000);
    const float r = MULTIPLY_SUB(k, 1.509958e-07f, MULTIPLY_SUB(k, 0.0009675026f, MULTIPLY_SUB(k, 3.140625f, x)));
    const float s = r * r;
    float y = is_cos ? 2.3194387e-05f : 2.6000548e-06f;
    y = MULTIPLY_ADD(s, y, is_cos ? -0.0013855927f : -0.00019806615f);
    y = MULTIPLY_ADD(s, y, is_cos ? 0.04166399f : 0.008333017f);
    y = MULTIPLY_ADD(s, y, is_cos ? -0.4999993f : -0.16666657f) * s;
    y = is_cos ? y + 1.0f : MULTIPLY_ADD(y, r, r);
    return bits & 1 ? -y : y;
}}
#endif
""",
    "compute_tanh": f"""\
#if PENDULUM_FIXED_POINT
#define compute_tanh tanhf
#else
/* Pairs of x and tanh x, from -8 to 8 in steps of 1/32. */
{format_table("tanh_table", np.column_stack([_TANH_ARGUMENTS, _TANH_SAMPLES]))}\
/* The quadratic Taylor series at the nearest entry, with an error below 1e-6. */
static inline float compute_tanh(float x) {{
    /* Floats near 393216 are 1/32 apart, so the sum has the index in its low bits. */
    const uint32_t index = get_bits(x + 393224.0f) - get_bits(393216.0f);
    if (index > 512) return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x;
    const float *const entry = tanh_table + 2 * index;
    const float d = x - READ_FLOAT(entry[0]), y = READ_FLOAT(entry[1]);
    /* 0.99994 in place of 1 compensates for most of the cubic term. */
    return MULTIPLY_ADD(MULTIPLY_SUB(y, y, 1.0f) * d, MULTIPLY_SUB(y, d, 0.99994f), y);
}}
#endif
""",
    "sum_row": f"""\
#if PENDULUM_FIXED_POINT
#define FIXED_ONE {2**FRACTION_BITS}

/* tanh from -8 to 8, in steps of 1/32. */
{format_table("fixed_tanh_table", np.rint(_TANH_SAMPLES * 2**FRACTION_BITS).astype(np.int16))}\
/* Scale the inputs and an appended 1 by FIXED_ONE >> shift. Return the least shift at which none exceeds FIXED_ONE. */
static int quantize_inputs(const float *inputs, int16_t *outputs, int count, int max_shift) {{
    int shift = 0;
    for (int i = 0; i < count; i++) {{
        const int exponent = (int)((get_bits(inputs[i]) >> 16 & 0x7F80) >> 7) - 126;
        if (exponent > shift) shift = exponent;
    }}
    if (shift > max_shift) shift = max_shift;
    if (shift > {FRACTION_BITS}) shift = {FRACTION_BITS};
    const float scale = (float)(FIXED_ONE >> shift);
    for (int i = 0; i < count; i++) {{
        /* Floats near 1.5 * 2^23 are 1 apart, so the sum has the rounded product in its low bits. */
        const uint32_t biased = get_bits(MULTIPLY_ADD(inputs[i], scale, 12582912.0f)) - 0x4B400000 + FIXED_ONE;
        if (biased <= 2UL * FIXED_ONE) outputs[i] = (int16_t)((int32_t)biased - FIXED_ONE);
        else outputs[i] = inputs[i] > 0.0f ? FIXED_ONE : -FIXED_ONE;
    }}
    outputs[count] = FIXED_ONE >> shift;
    return shift;
}}

/* The dot product of the row with the inputs. The last input represents 1, and its weight is the bias. */
static int32_t sum_row(const int16_t *row, const int16_t *inputs, int count) {{
    int32_t sum = 0;
#if defined(__AVR_HAVE_MUL__) && defined(__AVR_HAVE_LPMX__)
    /* Four 8-bit products for each weight. For the C below, GCC calls a library function. */
    int16_t weight, input;
    __asm__("1:\\tlpm %A1, Z+\\n\\tlpm %B1, Z+\\n\\tld %A2, X+\\n\\tld %B2, X+\\n\\t"
            "muls %B1, %B2\\n\\tadd %C0, r0\\n\\tadc %D0, r1\\n\\t"
            "mul %A1, %A2\\n\\tadd %A0, r0\\n\\tadc %B0, r1\\n\\tadc %C0, %6\\n\\tadc %D0, %6\\n\\t"
            "mulsu %B1, %A2\\n\\tsbc %D0, %6\\n\\tadd %B0, r0\\n\\tadc %C0, r1\\n\\tadc %D0, %6\\n\\t"
            "mulsu %B2, %A1\\n\\tsbc %D0, %6\\n\\tadd %B0, r0\\n\\tadc %C0, r1\\n\\tadc %D0, %6\\n\\t"
            "cp r26, %A5\\n\\tcpc r27, %B5\\n\\tbrne 1b\\n\\tclr r1"
            : "+&r"(sum), "=&a"(weight), "=&a"(input), "+&z"(row), "+&x"(inputs)
            : "r"(inputs + count), "r"((uint8_t)0) : "memory");
#else
    for (int i = 0; i < count; i++) sum += (int32_t)READ_INT16(row[i]) * inputs[i];
#endif
    return sum;
}}

/* tanh of sum / (FIXED_ONE << shift), by linear interpolation. `shift` is from 0 to 15. */
static int16_t compute_fixed_tanh(int32_t sum, int shift) {{
    /* An AVR shifts by a variable count in a loop, but by 8 at once. */
    const int32_t x = shift >= 8 ? sum >> 8 >> (shift & 7) : sum >> shift;
    if (x >= 8L * FIXED_ONE - 1) return FIXED_ONE;
    if (x <= -8L * FIXED_ONE) return -FIXED_ONE;
    /* The index is above the low 8 bits, which are the fraction of a step. */
    const uint32_t position = (uint32_t)(x + 8L * FIXED_ONE + 1) >> 1;
    const int16_t *const entry = fixed_tanh_table + (position >> 8);
    const int16_t y = READ_INT16(entry[0]);
    const uint16_t rise = (uint16_t)(READ_INT16(entry[1]) - y);
    const uint16_t fraction = (uint8_t)position;
    /* rise * fraction / 256, in two products that fit in 16 bits. */
    return (int16_t)(y + (int16_t)((rise >> 8) * fraction + (((rise & 255u) * fraction + 128) >> 8)));
}}
#else
/* The row's bias, plus the dot product of its weights with the inputs. `count` is a multiple of {BLOCK_SIZE}. */
static inline float sum_row(const float *row, const float *inputs, int count) {{
    float sum = READ_FLOAT(*row++);
#if defined(__arm__) && defined(__FP_FAST_FMAF) && __GNUC__ >= 8
    /* GCC loads floats only one at a time. */
#pragma GCC unroll 8
    for (int i = 0; i < count; i += {BLOCK_SIZE}) {{
        __asm__("vldmia %1!, {{s0-s7}}\\n\\tvldmia %2!, {{s8-s15}}\\n\\t"
{_ARM_PRODUCTS}
                : "+t"(sum), "+r"(row), "+r"(inputs) : : "d0", "d1", "d2", "d3", "d4", "d5", "d6", "d7", "memory");
    }}
#else
    for (int i = 0; i < count; i++) sum = MULTIPLY_ADD(READ_FLOAT(row[i]), inputs[i], sum);
#endif
    return sum;
}}
#endif
""",
}


def format_runtime(code: str, table_bytes: int, weight_count: int) -> str:
    """Return the preamble and the definitions that `code` needs.

    Args:
        code: Generated functions.
        table_bytes: The size of their constant tables, apart from the weights of networks.
        weight_count: The number of those weights.
    """
    definitions = ""
    for pattern, definition in reversed(_DEFINITIONS.items()):
        if re.search(rf"\b({pattern})\(", definitions + code):
            definitions = f"{definition}\n{definitions}"
    total_bytes = f"{table_bytes} + {weight_count + 2 * _TANH_SAMPLES.size} * (PENDULUM_FIXED_POINT ? 2 : 4)"
    return _PREAMBLE.format(table_bytes=total_bytes, max_bytes=_MAX_AVR_TABLE_BYTES) + definitions
