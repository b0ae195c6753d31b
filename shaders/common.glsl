// Keep arrays short and loops over them small: a driver that gives up unrolling moves the array out of registers, and
// the kernel runs ten times slower.
//
// Included first by every shader. Memory is reached through addresses, so there are no descriptors or binding limits.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

// Not every device has 64-bit integers, so an address is two words, except for a driver that can't compile those.
#ifdef WIDE_ADDRESSES
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define Address uint64_t
#else
#define Address uvec2
#endif
#include "constants.h"
#include "interface.h"

#define DECLARE_CONSTANT(id, name) layout(constant_id = id) const uint name = 32;
SHADER_CONSTANTS(DECLARE_CONSTANT)
#define DECLARE_OP(number, name) const uint name = number;
PI_OPS(DECLARE_OP)

layout(local_size_x_id = 0) in;

// A grid that passes the device's limits is dispatched in parts, and `part` is the first workgroup of this one.
#define DECLARE_ARGUMENTS(type) layout(push_constant) uniform Push { type args; layout(offset = PART_AT) uvec2 part; };
#define WORKGROUP (gl_WorkGroupID + uvec3(part.x, part.y % PART_Z, part.y / PART_Z))
#define GLOBAL_THREAD (WORKGROUP.x * THREADS + gl_LocalInvocationIndex)

#define DECLARE_VIEWS(name, type, alignment) \
    layout(buffer_reference, buffer_reference_align = alignment) restrict readonly buffer name { type at[]; }; \
    layout(buffer_reference, buffer_reference_align = alignment) restrict writeonly buffer Out##name { type at[]; };
DECLARE_VIEWS(Floats, float, 4)
DECLARE_VIEWS(Floats2, vec2, 8)
DECLARE_VIEWS(Floats4, vec4, 16)
DECLARE_VIEWS(Words, uint, 4)
DECLARE_VIEWS(Words2, uvec2, 8)
DECLARE_VIEWS(Words4, uvec4, 16)

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)

const uint INFINITY_BITS = 0x7F800000;

float not_a_number() { return uintBitsToFloat(0x7FC00000); }

// Magnitudes order as their bits do, and NaN sorts above infinity: an integer maximum loses neither.
uint magnitude_bits(float x) { return floatBitsToUint(x) & 0x7FFFFFFF; }

bool is_finite(float x) { return magnitude_bits(x) < INFINITY_BITS; }

// The address of item `index`, and the address `bytes` before `base`.
#ifdef WIDE_ADDRESSES
DECLARE_VIEWS(Addresses, Address, 8)

Address advance(Address base, uint index, uint item_bytes) { return base + Address(index) * item_bytes; }

Address retreat(Address base, uint bytes) { return base - bytes; }
#else
#define Addresses Words2

Address advance(Address base, uint index, uint item_bytes) {
    uint high, low, carry;
    umulExtended(index, item_bytes, high, low);
    low = uaddCarry(base.x, low, carry);
    return Address(low, base.y + high + carry);
}

Address retreat(Address base, uint bytes) { return base - uvec2(bytes, base.x < bytes); }
#endif

// The power of two that brings the largest magnitude to between 2^14 and 2^15, where halves keep the most.
float half_gain(uint largest_bits) { return uintBitsToFloat((268 - max(largest_bits >> 23, 30)) << 23); }

float undo_half_gain(uint largest_bits) {
    return largest_bits < INFINITY_BITS ? uintBitsToFloat((max(largest_bits >> 23, 30) - 14) << 23) : not_a_number();
}

#define EPSILON uintBitsToFloat(EPSILON_BITS)
#define SCALE uintBitsToFloat(SCALE_BITS)
#define CAP uintBitsToFloat(CAP_BITS)

// Turns infinities into NaN, ahead of a function that would level them off. `source` is what `x` was made from.
float unless_bad(float source, float x) { return is_finite(source) ? x : not_a_number(); }

float inverse_root(float x) { return unless_bad(x, inversesqrt(x)); }

float norm_factor(float squares, uint count) { return inverse_root(squares / float(count) + EPSILON); }

float sigmoid(float x) { return 1 / (1 + exp(min(-x, 80))); }

// CAP * tanh(x / CAP), if there is a cap. Near zero a series takes over, where the quotient would lose its digits.
float soft_cap(float x) {
    if (CAP_BITS == 0) return x;
    float y = x / CAP, square = y * y;
    float series = y * (1 + square * (-1 / 3.0 + square * (2 / 15.0 + square * (-17 / 315.0))));
    return unless_bad(x, (square < 0.04 ? series : 2 * sigmoid(2 * y) - 1) * CAP);
}

float gated(float gate, float up) {
    if (ACTIVATION == PI_SILU) return gate * sigmoid(gate) * up;
    if (ACTIVATION == PI_GELU) return gate * sigmoid(1.59576912 * (gate + 0.044715 * gate * gate * gate)) * up;
    if (ACTIVATION == PI_SIGMOID) return unless_bad(gate, sigmoid(gate) * up);
    float clamped = min(gate, 7);
    return unless_bad(gate, unless_bad(up, clamped * sigmoid(1.702 * clamped) * (clamp(up, -7, 7) + 1)));
}

// The element-wise ops, as nodes of their own or as the tail of another. A glu's `other` is its gate.
float finish(uint op, float x, float other, float scale) {
    if (op == PI_OP_GLU) return gated(other, x);
    if (op == PI_OP_ADD) return (x + other) * scale;
    return op == PI_OP_SCALE ? soft_cap(x * scale) : x;
}

// The element that RoPE turns element `i` of a head with; itself, if it stays as it is.
uint rope_partner(uint i) {
    return i >= 2 * ROPE_PAIRS ? i : SPLIT_HALVES == 0 ? i ^ 1 : i < ROPE_PAIRS ? i + ROPE_PAIRS : i - ROPE_PAIRS;
}

float rotate(float value, float partner_value, uint i, Address rotations, uint row) {
    if (i >= 2 * ROPE_PAIRS) return value;
    uint partner = rope_partner(i);
    vec2 angle = Floats2(rotations).at[row * ROTATIONS + (SPLIT_HALVES != 0 ? min(i, partner) : i / 2)];
    return value * angle.x + partner_value * (partner < i ? angle.y : -angle.y);
}

// A row of the step is a pi_row: {token, position, sequence, first page}.
Address find_page(Address rows, Address pages, uint row, uint page, uint kind) {
    return Addresses(pages).at[(ALONE != 0 ? 0 : Words4(rows).at[row].w) + page * PI_PAGE_KINDS + kind];
}
