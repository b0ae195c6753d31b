// Reads the tiles that interface.h describes. Every `family` is a constant once the calls are inlined.

const uint GROUPS = CEIL_DIV(COLUMNS, PI_GROUP);
const uint UNITS = CEIL_DIV(GROUPS, UNIT_GROUPS);

// 32 weights of one row, still packed.
struct Group {
    uvec4 words[8];
    uint high[2]; // the codes' high bits: one word for the group, or one for each half
    uint scales, outer;
};

bool has(uint family, uint flag) { return (family & flag) != 0; }

uint zero_code(uint family) { return has(family, PI_MINIMUM) ? 0 : 1 << ((family & PI_BITS) - 1); }

Address find_tile(uint family, Address matrix, uint tile) {
    uint bits = family & PI_BITS;
    uint row_bytes = has(family, PI_FLOAT) ? GROUPS * bits * 4 : UNITS * (bits * 16 + (has(family, PI_NESTED) ? 10 : 8));
    return advance(matrix, tile, row_bytes * TILE_ROWS);
}

// Group `g` of a unit. The groups of a unit share vectors, and so share loads when they are read together.
Group load_group(uint family, Address tile, uint unit, uint g, uint row) {
    uint bits = family & PI_BITS;
    Group group;
    if (has(family, PI_FLOAT)) {
        UNROLLED(i, 8)
            if (i < bits / 4) group.words[i] = Words4(tile).at[((unit * UNIT_GROUPS + g) * bits / 4 + i) * TILE_ROWS + row];
        return group;
    }
    Words4 codes = Words4(advance(tile, unit * bits * TILE_ROWS + row, 16));
    group.words[0] = codes.at[(bits == 8 ? 2 * g : g) * TILE_ROWS];
    if (bits == 8) group.words[1] = codes.at[(2 * g + 1) * TILE_ROWS];
    if (bits == 5) group.high[0] = codes.at[4 * TILE_ROWS][g];
    if (bits == 6) {
        uvec4 high = codes.at[(4 + g / 2) * TILE_ROWS];
        UNROLLED(i, 2) group.high[i] = g % 2 == 0 ? high[i] : high[2 + i];
    }
    uvec2 scales = Words2(tile).at[(UNITS * bits * 2 + unit) * TILE_ROWS + row];
    group.scales = (g < 2 ? scales.x : scales.y) >> g % 2 * 16;
    if (has(family, PI_NESTED)) group.outer = Words(tile).at[(UNITS * (bits * 4 + 2) + unit / 2) * TILE_ROWS + row];
    return group;
}

// Codes 4 * quad to 4 * quad + 3, one a byte. This undoes pi_pack_group.
uint quad_codes(uint family, Group group, uint quad) {
    uint bits = family & PI_BITS;
    if (bits == 8) return group.words[quad / 4][quad % 4];
    uint codes = group.words[0][quad / 2] >> quad % 2 * 4 & 0x0F0F0F0F;
    if (bits == 4) return codes;
    uint first_bit = quad * (bits - 4), high = group.high[first_bit / 8], bit = first_bit % 8;
    return codes | (bit < 4 ? high << 4 - bit : high >> bit - 4) & (bits == 5 ? 0x10101010 : 0x30303030);
}

// The scales of the group's two halves, and its minimum.
vec3 group_scales(uint family, Group group) {
    if (!has(family, PI_NESTED)) return vec3(unpackHalf2x16(group.scales).xx, 0);
    vec2 outer = unpackHalf2x16(group.outer);
    vec2 inner = vec2(bitfieldExtract(int(group.scales), 0, 8), bitfieldExtract(int(group.scales), 8, 8));
    return has(family, PI_HALF_GROUPS) ? vec3(outer.x * inner, 0) : (outer * inner).xxy;
}

vec2 unpack_pair(uint family, uint word) {
    return has(family, PI_BRAIN) ? uintBitsToFloat(uvec2(word << 16, word & 0xFFFF0000)) : unpackHalf2x16(word);
}

vec4 quad_weights(uint family, Group group, uint quad) {
    if (family == (PI_FLOAT | 32)) return uintBitsToFloat(group.words[quad]);
    if (has(family, PI_FLOAT)) {
        uvec4 words = group.words[quad / 2];
        return vec4(unpack_pair(family, words[quad % 2 * 2]), unpack_pair(family, words[quad % 2 * 2 + 1]));
    }
    vec3 scales = group_scales(family, group);
    vec4 codes = vec4(uvec4(quad_codes(family, group, quad)) >> uvec4(0, 8, 16, 24) & 255);
    return (codes - float(zero_code(family))) * scales[quad / 4] - scales.z;
}
