// What the two kernels on the matrix units share: weights as halves, and finishing four results at a time.
#include "matrices.glsl"
#include "linear.glsl"

float half_gain_of(uint matrix) { return Floats(retreat(OF_SEGMENT(matrix, args.weights), 4)).at[0]; }

// Weights 0 and 2 of a quad, then 1 and 3. A code in the low bits of the half 1024 is that half plus the code.
uvec2 quad_halves(uint family, Group group, uint quad, float gain) {
    if (has(family, PI_FLOAT)) {
        vec4 weights = quad_weights(family, group, quad) * gain;
        return uvec2(packHalf2x16(weights.xz), packHalf2x16(weights.yw));
    }
    f16vec4 scales = f16vec4(group_scales(family, group) * gain);
    uint codes = quad_codes(family, group, quad);
    uvec2 halves;
    UNROLLED(i, 2) {
        f16vec2 centred = unpackFloat2x16(codes >> 8 * i & 0x00FF00FF | 0x64006400) - float16_t(1024 + PI_ZERO_CODE(family));
        halves[i] = packFloat2x16(fma(centred, f16vec2(scales[quad / 4]), f16vec2(-scales[2 + quad / 4])));
    }
    return halves;
}

uvec4 octet_halves(uint family, Group group, uint octet, float gain) {
    return uvec4(quad_halves(family, group, 2 * octet, gain), quad_halves(family, group, 2 * octet + 1, gain));
}

const bool WHOLE_QUADS = (WIDTH_0 | WIDTH_1 | WIDTH_2) % 4 == 0;

// `undo` holds the inverses of the two matrices' half gains.
void store_quad(uint segment, uint expert, uint token, uint row, vec4 sums, vec4 up_sums, vec2 undo) {
    float factor = Floats(args.operand).at[token / SHARING];
    uint width = width_of(segment);
    vec4 results;
    UNROLLED(i, 4) {
        vec2 extras = load_extras(segment, expert, token, WHOLE_QUADS ? row + i : min(row + i, width - 1));
        results[i] = finish_sums(segment, sums[i] * undo.x * factor, up_sums[i] * undo.y * factor, extras);
    }
    Address out_row = advance(OF_SEGMENT(segment, args.results), token, 4 * width);
    if (WHOLE_QUADS) OutFloats4(out_row).at[row / 4] = results;
    else UNROLLED(i, 4) if (row + i < width) OutFloats(out_row).at[row + i] = results[i];
}
