// Reads the tiles that interface.h describes. Every `family` is a constant once the calls are inlined.

const uint GROUPS = CEIL_DIV(COLUMNS, PI_GROUP);
const uint UNITS = CEIL_DIV(GROUPS, UNIT_GROUPS);

// Where a token's vector of eight halves lies in a matrix product's operand.
uint halves_at(uint token, uint vector) {
    return FACTOR_BYTES / 16 + (token / 16 * UNITS * 8 + vector / 2) * 32 + token % 16 * 2 + vector % 2;
}

// 32 weights of one row, still packed.
struct Group {
    uvec4 words[8]; // floats, or the codes' low bits
    uvec2 high;
    uint scales, outer;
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

bool has(uint family, uint flag) { return (family & flag) != 0; }

Address find_tile(uint family, Address matrix, uint tile) {
    uint row_bytes = has(family, PI_FLOAT) ? GROUPS * (family & PI_BITS) * 4 : UNITS * UNIT_BYTES(family);
    if (PIECE_BYTES == 0) return advance(matrix, tile, row_bytes * TILE_ROWS);
    uint piece_tiles = PIECE_BYTES / (row_bytes * TILE_ROWS);
    Address piece = Words2(retreat(matrix, PIECE_BEFORE(tile / piece_tiles))).at[0];
    return advance(piece, tile % piece_tiles, row_bytes * TILE_ROWS);
}

// Group `g`'s words in a plane that has one or two for each group.
uvec2 pick_words(uvec4 words, uint count, uint g) {
    uvec2 pair = g * count % 4 < 2 ? words.xy : words.zw;
    return count == 1 && g % 2 == 1 ? pair.yx : pair;
}

// Group `g` of a unit. The groups of a unit share vectors, and so share loads when they are read together.
Group load_group(uint family, Address tile, uint unit, uint g, uint row) {
    uint bits = family & PI_BITS, low = PI_LOW_BITS(family);
    Words4 vectors = Words4(advance(tile, unit * bits * TILE_ROWS + row, 16));
    Group group;
    if (has(family, PI_FLOAT)) {
        UNROLLED(v, 8) if (v < bits / 4) group.words[v] = vectors.at[(g * bits / 4 + v) * TILE_ROWS];
        return group;
    }
    group.words[0] = vectors.at[g * low / 4 * TILE_ROWS];
    if (low == 8) group.words[1] = vectors.at[(2 * g + 1) * TILE_ROWS];
    if (low == 2) group.words[0].xy = pick_words(group.words[0], 2, g);
    if (bits != low) group.high = pick_words(vectors.at[(low + g * (bits - low) / 4) * TILE_ROWS], bits - low, g);
    uint scale_bytes = SCALE_BYTES(family), at = (UNITS * bits * 4 / scale_bytes + unit) * TILE_ROWS + row;
    if (scale_bytes == 1) group.scales = Words(tile).at[at] >> g * 8;
    if (scale_bytes == 2) {
        uvec2 scales = Words2(tile).at[at];
        group.scales = (g < 2 ? scales.x : scales.y) >> g % 2 * 16;
    }
    if (scale_bytes == 4) group.scales = Words4(tile).at[at][g];
    if (has(family, PI_NESTED)) group.outer = Words(tile).at[(UNITS * (bits * 4 + scale_bytes) + unit / 2) * TILE_ROWS + row];
    return group;
}

// Undoes pi_pack_group for one quad. A table's values come out as codes of 8 bits.
uint quad_codes(uint family, Group group, uint quad) {
    uint low = PI_LOW_BITS(family), high = (family & PI_BITS) - low, bit = quad * high % 8;
    uint codes = group.words[quad * low / 32][quad * low / 8 % 4] >> quad * low % 8 & 0x01010101u * ((1 << low) - 1);
    if (high != 0) {
        uint plane = group.high[quad * high / 8];
        codes |= (bit < low ? plane << low - bit : plane >> bit - low) & 0x01010101u * ((1 << high) - 1 << low);
    }
    if (family < PI_TABLE) return codes;
    uint values = 0;
    UNROLLED(i, 4) values += tables[(family / PI_TABLE - 1) * 16 + (codes >> 8 * i & 15)] << 8 * i;
    return values;
}

// As pi_block_scales: the scales of the group's two halves, then their minimums.
vec4 group_scales(uint family, Group group) {
    uint bytes = group.scales;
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

vec2 unpack_pair(uint family, uint word) {
    return has(family, PI_BRAIN) ? uintBitsToFloat(uvec2(word << 16, word & 0xFFFF0000)) : unpackHalf2x16(word);
}

vec4 quad_weights(uint family, Group group, uint quad) {
    if (family == (PI_FLOAT | 32)) return uintBitsToFloat(group.words[quad]);
    if (has(family, PI_FLOAT)) {
        uvec4 words = group.words[quad / 2];
        return vec4(unpack_pair(family, words[quad % 2 * 2]), unpack_pair(family, words[quad % 2 * 2 + 1]));
    }
    vec4 scales = group_scales(family, group), codes = vec4(uvec4(quad_codes(family, group, quad)) >> uvec4(0, 8, 16, 24) & 255);
    return (codes - float(PI_ZERO_CODE(family))) * scales[quad / 4] - scales[2 + quad / 4];
}
