// Included first by every shader. Memory is reached through addresses, so there are no descriptors or binding limits.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

#define Address uvec2
#include "constants.h"
#include "interface.h"

#define DECLARE_CONSTANT(id, name) layout(constant_id = id) const uint name = 32;
SHADER_CONSTANTS(DECLARE_CONSTANT)
#define DECLARE_OP(number, name) const uint name = number;
PI_OPS(DECLARE_OP)

layout(local_size_x_id = 0) in;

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

// The address of item `index`, in 64 bits.
Address advance(Address base, uint index, uint item_bytes) {
    uint high, low, carry;
    umulExtended(index, item_bytes, high, low);
    low = uaddCarry(base.x, low, carry);
    return Address(low, base.y + high + carry);
}

// The power of two that brings the largest magnitude to between 2^14 and 2^15, where halves keep the most.
float half_gain(uint largest_bits) { return uintBitsToFloat((268 - max(largest_bits >> 23, 30)) << 23); }

float undo_half_gain(uint largest_bits) {
    return largest_bits < INFINITY_BITS ? uintBitsToFloat((max(largest_bits >> 23, 30) - 14) << 23) : not_a_number();
}

// 1 / infinity would hide an overflow.
float norm_factor(float squares, float epsilon) {
    return is_finite(squares) ? inversesqrt(squares / float(COLUMNS) + epsilon) : not_a_number();
}

float silu_gate(float gate, float up) { return gate / (1 + exp(min(-gate, 80))) * up; }

// Element `i` of the head that starts at float `head` of `x`, after RoPE.
float rotated(Address x, uint head, uint i, Rotations rotations, uint row) {
    float value = Floats(x).at[head + i];
    if (i >= 2 * ROPE_PAIRS) return value;
    bool second = SPLIT_HALVES != 0 ? i >= ROPE_PAIRS : (i & 1) != 0;
    uint partner = SPLIT_HALVES != 0 ? (second ? i - ROPE_PAIRS : i + ROPE_PAIRS) : i ^ 1;
    vec2 angle = Floats2(rotations.angles).at[row * rotations.stride + (SPLIT_HALVES != 0 ? min(i, partner) : i / 2)];
    return value * angle.x + Floats(x).at[head + partner] * (second ? angle.y : -angle.y);
}
