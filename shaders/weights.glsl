// Reads the tiles that interface.h describes. Every `family` is a constant once the calls are inlined.

const uint GROUPS = CEIL_DIV(COLUMNS, PI_GROUP);
const uint UNITS = CEIL_DIV(GROUPS, UNIT_GROUPS);

// Where a token's vector of eight halves lies in a matrix product's operand.
uint halves_at(uint token, uint vector) { return FACTOR_BYTES / 16 + token * UNITS * 16 + vector; }

#define has(family, flag) (((family) & (flag)) != 0)

// Mostly settled by the constants alone, which spares drivers from inlining code that they would then drop.
const bool USES_FLOATS = has(FAMILY_0 | FAMILY_1 | FAMILY_2, PI_FLOAT);
const bool USES_CODES = has(~FAMILY_0 | ~FAMILY_1 * uint(FAMILY_1 != 0) | ~FAMILY_2 * uint(FAMILY_2 != 0), PI_FLOAT);
#define IS_FLOAT(family) (USES_FLOATS && USES_CODES ? has(family, PI_FLOAT) : USES_FLOATS)

// 32 weights of one row, still packed.
struct Group {
    uvec4 words[8]; // floats, or the codes' low bits
    uvec2 high;
    uint scales, scales_shift, outer;
};

const int TABLES[] = PI_TABLES;
const float TABLE_UNITS[] = PI_TABLE_UNITS;
const bool USES_TABLES = FAMILY_0 >= PI_TABLE || FAMILY_1 >= PI_TABLE || FAMILY_2 >= PI_TABLE;

// Each table's values as codes of 8 bits. Sixteen entries lie in sixteen banks, so look-ups never collide.
shared uint tables[USES_TABLES ? TABLES.length() : 1];

void load_tables() {
    if (!USES_TABLES) return;
    for (uint i = gl_LocalInvocationIndex; i < TABLES.length(); i += THREADS) tables[i] = TABLES[i] + 128;
    barrier();
}

Address find_tile(const uint family, Address matrix, uint tile) {
    uint row_bytes = has(family, PI_FLOAT) ? GROUPS * (family & PI_BITS) * 4 : UNITS * UNIT_BYTES(family);
    if (PIECE_BYTES == 0) return advance(matrix, tile, row_bytes * TILE_ROWS);
    uint piece_tiles = PIECE_BYTES / (row_bytes * TILE_ROWS);
    Address piece = Addresses(retreat(matrix, PIECE_BEFORE(tile / piece_tiles))).at[0];
    return advance(piece, tile % piece_tiles, row_bytes * TILE_ROWS);
}

// How a group is read: TOGETHER with the rest of its unit, so that they share loads of whole vectors; or else alone, from
// the row that is this many further on. That number is a constant, so such rows share their addresses.
const uint TOGETHER = 0xFFFFFFFF;

// In a plane where each row has vectors of `size` words: `count` words from word `first` on.
uvec4 pick_words(const Address tile, const uint vector, const uint size, const uint first, const uint count, const uint ahead) {
    uint later = first / size * TILE_ROWS, within = first % size;
    if (ahead != TOGETHER) {
        Address words = advance(tile, (vector + later) * size + within, 4);
        return count == 1 ? Words(words).at[ahead * size].xxxx : count == 2 ? Words2(words).at[ahead * size / 2].xyxy : Words4(words).at[ahead];
    }
    Address own = advance(tile, vector, 4 * size);
    uvec4 words = size == 1 ? Words(own).at[later].xxxx : size == 2 ? Words2(own).at[later].xyxy : Words4(own).at[later];
    words = within < 2 ? words : words.zwzw;
    return within % 2 == 1 ? words.yyyy : words;
}

uvec4 load_floats(const uint family, const Address tile, const uint index, const uint row, const uint vector, const uint ahead) {
    return Words4(advance(tile, index * (family & PI_BITS) / 4 * TILE_ROWS + row, 16)).at[vector * TILE_ROWS + (ahead == TOGETHER ? 0 : ahead)];
}

Group load_group(const uint family, const Address tile, const uint unit, const uint g, const uint row, const uint ahead) {
    uint bits = family & PI_BITS, low = PI_LOW_BITS(family), high = bits - low, codes = unit * bits * TILE_ROWS + row;
    Group group;
    if (IS_FLOAT(family)) {
        UNROLLED(v, 8) if (v < bits / 4) group.words[v] = load_floats(family, tile, unit * UNIT_GROUPS + g, row, v, ahead);
        return group;
    }
    group.words[0] = pick_words(tile, codes, 4, g * low, min(low, 4), ahead);
    if (low == 8) group.words[1] = pick_words(tile, codes, 4, g * low + 4, 4, ahead);
    if (high != 0) group.high = pick_words(tile, codes, 4, 4 * low + g * high, high, ahead).xy;
    uint scale_bytes = SCALE_BYTES(family), scales = (UNITS * bits * 4 / scale_bytes + unit) * TILE_ROWS + row;
    group.scales = pick_words(tile, scales, scale_bytes, g * scale_bytes / 4, 1, ahead).x;
    group.scales_shift = g * scale_bytes % 4 * 8;
    if (has(family, PI_NESTED)) group.outer = pick_words(tile, (UNITS * (bits * 4 + scale_bytes) + unit / 2) * TILE_ROWS + row, 1, 0, 1, ahead).x;
    return group;
}

// The FP4 table by arithmetic, on all eight codes of a word. Its magnitudes count up by 1 as far as 4, then by 2, 2, 4.
uint fp4_codes(const uint word, const uint shift) {
    uint past_four = word & (word >> 2 & 0x11111111) * 3;
    uint magnitudes = (word & 0x77777777) + past_four + (past_four & past_four << 1), signs = word >> shift + 3 & 0x01010101;
    return (magnitudes >> shift & 0x0F0F0F0F ^ signs * 255 ^ 0x80808080) + signs;
}

// Undoes PI_PACK_QUADS for one quad. A table's values come out as codes of 8 bits.
uint quad_codes(const uint family, Group group, const uint quad) {
    if (USES_TABLES && family / PI_TABLE == 2) return fp4_codes(group.words[0][quad / 2], quad % 2 * 4);
    uint low = PI_LOW_BITS(family), high = (family & PI_BITS) - low, bit = quad * high % 8;
    uint codes = group.words[quad * low / 32][quad * low / 8 % 4] >> quad * low % 8 & 0x01010101u * ((1 << low) - 1);
    if (high != 0) {
        uint plane = group.high[quad * high / 8];
        codes |= (bit < low ? plane << low - bit : plane >> bit - low) & 0x01010101u * ((1 << high) - 1 << low);
    }
    if (!USES_TABLES || family < PI_TABLE) return codes;
    uint values = 0;
    UNROLLED(i, 4) values += tables[(family / PI_TABLE - 1) * 16 + (codes >> 8 * i & 15)] << 8 * i;
    return values;
}

// As pi_block_scales: the scales of the group's two halves, then their minimums.
vec4 group_scales(const uint family, Group group) {
    uint bytes = group.scales >> group.scales_shift;
    if (has(family, PI_POWER)) return vec4(vec2(uintBitsToFloat(max(bytes & 255, 1) - 1 << 23)), 0, 0);
    if (has(family, PI_MINIFLOAT)) {
        uvec2 fields = uvec2(bytes, bytes >> 8) & 255;
        return vec4(mix(uintBitsToFloat((fields << 20) + (119 << 23)), vec2(fields) / 1024, lessThan(fields, uvec2(8))), 0, 0);
    }
    vec2 outer = unpackHalf2x16(has(family, PI_NESTED) ? group.outer : bytes);
    if (family >= PI_TABLE) outer.x *= TABLE_UNITS[family / PI_TABLE - 1];
    if (!has(family, PI_NESTED)) return has(family, PI_MINIMUM) ? outer.xxyy : vec4(outer.xx, 0, 0);
    if (has(family, PI_MINIMUM) && has(family, PI_HALF_GROUPS)) return outer.xxyy * vec4(uvec4(bytes) >> uvec4(0, 8, 4, 12) & 15);
    vec2 inner = vec2(bitfieldExtract(int(bytes), 0, 8), bitfieldExtract(int(bytes), 8, 8));
    if (has(family, PI_MINIMUM)) return (outer * inner).xxyy;
    return vec4(outer.x * (has(family, PI_HALF_GROUPS) ? inner : inner.xx), 0, 0);
}

vec2 unpack_pair(const uint family, uint word) {
    return has(family, PI_BRAIN) ? uintBitsToFloat(uvec2(word << 16, word & 0xFFFF0000)) : unpackHalf2x16(word);
}

vec4 quad_floats(const uint family, Group group, const uint quad) {
    if (family == (PI_FLOAT | 32)) return uintBitsToFloat(group.words[quad]);
    uvec4 words = group.words[quad / 2];
    return vec4(unpack_pair(family, words[quad % 2 * 2]), unpack_pair(family, words[quad % 2 * 2 + 1]));
}

vec4 quad_weights(const uint family, Group group, const uint quad) {
    if (IS_FLOAT(family)) return quad_floats(family, group, quad);
    vec4 scales = group_scales(family, group), codes = vec4(uvec4(quad_codes(family, group, quad)) >> uvec4(0, 8, 16, 24) & 255);
    return (codes - float(PI_ZERO_CODE(family))) * scales[quad / 4] - scales[2 + quad / 4];
}
