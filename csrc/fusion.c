/* Groups nodes into stages. Watching a node never changes the groups: it only adds stages on the side. */
#include <stdlib.h>

#include "plan.h"

#define KNOWN_READERS 8

typedef struct {
    int reader_count;
    const pi_node *readers[KNOWN_READERS]; /* the first few */
    const pi_node *leader;                 /* the node whose stage computes this one */
    pi_stage stage;                        /* if it leads */
    bool wanted_aside, crosses;            /* the second: a reader is on another device */
} node_facts;

typedef struct {
    const pi_graph *graph;
    const pi_plan_options *options;
    node_facts *facts;
} fusion;

static node_facts *facts_of(const fusion *f, const pi_node *node) { return &f->facts[pi_node_index(f->graph, node)]; }

static bool must_be_stored(const fusion *f, const pi_node *node) {
    return facts_of(f, node)->crosses || pi_marks_of(f->options, pi_node_index(f->graph, node)) & PI_PATCHED;
}

static const pi_node *only_reader(const fusion *f, const pi_node *node) {
    const node_facts *facts = facts_of(f, node);
    return facts->reader_count == 1 && !must_be_stored(f, node) ? facts->readers[0] : NULL;
}

static void absorb(const fusion *f, const pi_stage *stage, const pi_node *node) {
    facts_of(f, node)->leader = stage->node;
}

static pi_stage plain_stage(const pi_node *node) {
    pi_stage stage = {
        .op = node->op, .node = node, .outputs = {node}, .segments = {node}, .segment_count = 1, .part = node->part};
    for (int i = 0; i < node->input_count; i++) stage.inputs[i] = node->inputs[i];
    return stage;
}

static const pi_node *free_tail(const fusion *f, const pi_node *node, pi_op op) {
    const pi_node *tail = only_reader(f, node);
    return tail && tail->op == op && facts_of(f, tail)->leader == tail ? tail : NULL;
}

static void set_tail(const fusion *f, pi_stage *stage, const pi_node *tail) {
    stage->tail = stage->outputs[0] = tail;
    absorb(f, stage, tail);
}

/* Takes in a reader whose other input is already computed. */
static void fuse_binary_tail(const fusion *f, pi_stage *stage, const pi_node *tail) {
    if (!tail) return;
    const pi_node *other = tail->inputs[tail->inputs[0] == stage->node];
    if (other > stage->node || other->width != tail->width || (tail->op == PI_OP_GLU && other != tail->inputs[0]))
        return;
    stage->inputs[stage->node->input_count] = other;
    set_tail(f, stage, tail);
}

static bool are_siblings(const pi_node *a, const pi_node *b) {
    return a->op == b->op && a->part == b->part && a->inputs[0] == b->inputs[0] && a->inputs[1] == b->inputs[1];
}

/* The glu that takes this matrix's value and a sibling's, and is their only reader. */
static const pi_node *pairing_glu(const fusion *f, const pi_node *node) {
    const pi_node *glu = free_tail(f, node, PI_OP_GLU);
    if (!glu || !are_siblings(glu->inputs[0], glu->inputs[1]) || glu->inputs[0]->width != glu->width) return NULL;
    return only_reader(f, glu->inputs[0]) && only_reader(f, glu->inputs[1]) ? glu : NULL;
}

static void gather_siblings(const fusion *f, pi_stage *stage) {
    const node_facts *source = facts_of(f, stage->inputs[0]);
    for (int i = 0; i < PI_MIN(source->reader_count, KNOWN_READERS) && stage->segment_count < PI_MAX_SEGMENTS; i++) {
        const pi_node *sibling = source->readers[i];
        if (sibling <= stage->node || !are_siblings(sibling, stage->node) || pairing_glu(f, sibling)) continue;
        stage->outputs[stage->segment_count] = sibling;
        stage->segments[stage->segment_count++] = sibling;
        absorb(f, stage, sibling);
    }
}

/* A norm that only matrices read is never stored: each of their stages applies it. */
static bool folds_into_matrices(const fusion *f, const pi_node *norm) {
    const node_facts *facts = facts_of(f, norm);
    bool folds = norm->op == PI_OP_NORM && norm->head_dim == norm->width && facts->reader_count <= KNOWN_READERS;
    if (must_be_stored(f, norm)) return false;
    for (int i = 0; folds && i < facts->reader_count; i++)
        folds = pi_multiplies(facts->readers[i]->op) && facts->readers[i]->weight->columns == norm->width;
    return folds;
}

static void fuse_matrices(const fusion *f, pi_stage *stage) {
    const pi_node *node = stage->node, *glu = pairing_glu(f, node);
    if (glu) {
        for (stage->segment_count = 0; stage->segment_count < 2; stage->segment_count++)
            absorb(f, stage, stage->segments[stage->segment_count] = glu->inputs[stage->segment_count]);
        set_tail(f, stage, glu);
    } else if (node->op == PI_OP_LINEAR) {
        gather_siblings(f, stage);
    }
    if (node->op == PI_OP_LINEAR && stage->segment_count == 1) {
        const pi_node *add = free_tail(f, node, PI_OP_ADD), *scale = free_tail(f, node, PI_OP_SCALE);
        if (add && add->scale == 1) fuse_binary_tail(f, stage, add);
        if (scale) set_tail(f, stage, scale);
    }
    if (folds_into_matrices(f, node->inputs[0])) {
        stage->norm = node->inputs[0];
        stage->inputs[0] = stage->norm->inputs[0];
        absorb(f, stage, stage->norm);
    }
}

/* Whether the stage's input `i` comes from an op over its own heads that nothing else reads. */
static bool is_head_op(const fusion *f, const pi_stage *stage, int i, pi_op op) {
    const pi_node *input = stage->inputs[i];
    return input->op == op && only_reader(f, input) && input->head_dim == stage->node->head_dim;
}

static const pi_node *take_input(const fusion *f, pi_stage *stage, int i) {
    const pi_node *input = stage->inputs[i];
    absorb(f, stage, input);
    stage->inputs[i] = input->inputs[0];
    return input;
}

static void fuse_attention(const fusion *f, pi_stage *stage) {
    int count = stage->node->input_count, rotated = PI_MIN(count, 2);
    const pi_node *first = stage->inputs[0];
    for (int i = 0; i < rotated; i++) {
        const pi_node *rope = stage->inputs[i];
        if (!is_head_op(f, stage, i, PI_OP_ROPE) || rope->weight->columns % 4 || rope->rotation != first->rotation ||
            rope->split_halves != first->split_halves)
            return;
    }
    stage->rope = first;
    for (int i = 0; i < rotated; i++) take_input(f, stage, i);
    first = stage->inputs[0];
    for (int i = 0; i < count; i++) {
        const pi_node *norm = stage->inputs[i];
        bool gains_fit = i < 2 ? norm->weight && norm->weight->columns == norm->head_dim : !norm->weight;
        if (!is_head_op(f, stage, i, PI_OP_NORM) || !gains_fit || norm->epsilon != first->epsilon) return;
        stage->head_norms[i] = take_input(f, stage, i);
    }
}

static void group_nodes(const fusion *f) {
    const pi_node *end = f->graph->nodes + f->graph->node_count;
    for (const pi_node *node = f->graph->nodes; node < end; node++) {
        facts_of(f, node)->leader = node;
        for (int i = 0; i < node->input_count; i++) {
            node_facts *input = facts_of(f, node->inputs[i]);
            if (input->reader_count < KNOWN_READERS) input->readers[input->reader_count] = node;
            input->reader_count++;
            input->crosses |= node->inputs[i]->part != node->part;
        }
    }
    for (const pi_node *node = f->graph->nodes; node < end; node++) {
        node_facts *facts = facts_of(f, node);
        if (facts->leader != node) continue;
        facts->stage = plain_stage(node);
        if (pi_multiplies(node->op)) fuse_matrices(f, &facts->stage);
        if (node->op == PI_OP_NORM || node->op == PI_OP_MIX) {
            fuse_binary_tail(f, &facts->stage, free_tail(f, node, PI_OP_ADD));
            fuse_binary_tail(f, &facts->stage, free_tail(f, node, PI_OP_GLU));
        }
        if (node->op == PI_OP_ATTENTION) fuse_attention(f, &facts->stage);
    }
}

static void want(const fusion *f, const pi_node *node) {
    pi_stage *stage = &facts_of(f, facts_of(f, node)->leader)->stage;
    for (int i = 0; i < PI_MAX_SEGMENTS; i++) {
        if (stage->outputs[i] == node) return;
        if (stage->segments[i] == node && pi_multiplies(stage->op) && f->options->stores_members) {
            stage->members[i] = node;
            return;
        }
    }
    facts_of(f, node)->wanted_aside = true;
    for (int i = 0; i < node->input_count; i++) want(f, node->inputs[i]);
}

int pi_fuse(const pi_graph *graph, const pi_plan_options *options, pi_stage *stages, pi_call *call) {
    fusion f = {graph, options, pi_alloc((size_t)graph->node_count, sizeof(node_facts), call)};
    if (!f.facts) return 0;
    group_nodes(&f);
    for (int i = 0; i < graph->node_count; i++)
        if (pi_marks_of(options, i)) want(&f, &graph->nodes[i]);
    int count = 0;
    for (int i = 0; i < graph->node_count; i++) {
        if (f.facts[i].wanted_aside) {
            stages[count] = plain_stage(&graph->nodes[i]);
            stages[count++].aside = true;
        }
        if (f.facts[i].leader == &graph->nodes[i]) stages[count++] = f.facts[i].stage;
    }
    free(f.facts);
    return count;
}
