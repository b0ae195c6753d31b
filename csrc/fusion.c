/* Groups nodes into stages. Watching a node never changes the groups: it only adds stages on the side. */
#include <stdlib.h>

#include "plan.h"

typedef struct {
    int reader_count;
    const pi_node *readers[PI_MAX_SEGMENTS]; /* the first few */
    const pi_node *leader;                   /* the node whose stage computes this one */
    pi_stage stage;                          /* if it leads */
    bool wanted_aside;
} node_facts;

typedef struct {
    const pi_graph *graph;
    node_facts *facts;
} fusion;

static node_facts *facts_of(const fusion *f, const pi_node *node) { return &f->facts[pi_node_index(f->graph, node)]; }

static const pi_node *only_reader(const fusion *f, const pi_node *node) {
    const node_facts *facts = facts_of(f, node);
    return facts->reader_count == 1 ? facts->readers[0] : NULL;
}

static void absorb(const fusion *f, const pi_stage *stage, const pi_node *node) {
    facts_of(f, node)->leader = stage->node;
}

static pi_stage plain_stage(const pi_node *node) {
    pi_stage stage = {.op = node->op, .node = node, .outputs = {node}, .segments = {node}, .segment_count = 1};
    for (int i = 0; i < node->input_count; i++) stage.inputs[i] = node->inputs[i];
    return stage;
}

static void fuse_tail(const fusion *f, pi_stage *stage) {
    const pi_node *tail = only_reader(f, stage->segments[0]);
    if (!tail || facts_of(f, tail)->leader != tail) return;
    if (tail->op == PI_OP_GLU && stage->segment_count == 2 && only_reader(f, stage->segments[1]) == tail) {
        stage->segments[0] = tail->inputs[0];
        stage->segments[1] = tail->inputs[1];
    } else if (tail->op == PI_OP_ADD && stage->segment_count == 1) {
        const pi_node *residual = tail->inputs[tail->inputs[0] == stage->node];
        if (residual > stage->node) return;
        stage->inputs[1] = residual;
    } else if (tail->op != PI_OP_SCALE || stage->segment_count != 1) {
        return;
    }
    stage->tail = stage->outputs[0] = tail;
    stage->outputs[1] = NULL;
    absorb(f, stage, tail);
}

static void fuse_linear(const fusion *f, pi_stage *stage) {
    const pi_node *input = stage->inputs[0];
    const node_facts *source = facts_of(f, input);
    for (int i = 0; i < PI_MIN(source->reader_count, PI_MAX_SEGMENTS); i++) {
        const pi_node *sibling = source->readers[i];
        if (sibling <= stage->node || sibling->op != PI_OP_LINEAR) continue;
        stage->outputs[stage->segment_count] = sibling;
        stage->segments[stage->segment_count++] = sibling;
        absorb(f, stage, sibling);
    }
    if (input->op == PI_OP_NORM && source->reader_count == stage->segment_count) {
        stage->norm = input;
        stage->inputs[0] = input->inputs[0];
        absorb(f, stage, input);
    }
    fuse_tail(f, stage);
}

static void fuse_attention(const fusion *f, pi_stage *stage) {
    const pi_node *first = stage->inputs[0];
    for (int i = 0; i < 2; i++) {
        const pi_node *rope = stage->inputs[i];
        if (rope->op != PI_OP_ROPE || !only_reader(f, rope) || rope->head_dim != stage->node->head_dim) return;
        if (rope->weight != first->weight || rope->split_halves != first->split_halves) return;
    }
    stage->rope = first;
    for (int i = 0; i < 2; i++) {
        absorb(f, stage, stage->inputs[i]);
        stage->inputs[i] = stage->inputs[i]->inputs[0];
    }
}

static void group_nodes(const fusion *f) {
    const pi_node *end = f->graph->nodes + f->graph->node_count;
    for (const pi_node *node = f->graph->nodes; node < end; node++) {
        facts_of(f, node)->leader = node;
        for (int i = 0; i < node->input_count; i++) {
            node_facts *input = facts_of(f, node->inputs[i]);
            if (input->reader_count < PI_MAX_SEGMENTS) input->readers[input->reader_count] = node;
            input->reader_count++;
        }
    }
    for (const pi_node *node = f->graph->nodes; node < end; node++) {
        node_facts *facts = facts_of(f, node);
        if (facts->leader != node) continue;
        facts->stage = plain_stage(node);
        if (node->op == PI_OP_LINEAR) fuse_linear(f, &facts->stage);
        if (node->op == PI_OP_ATTENTION) fuse_attention(f, &facts->stage);
    }
}

static void want(const fusion *f, const pi_node *node) {
    const pi_stage *stage = &facts_of(f, facts_of(f, node)->leader)->stage;
    for (int i = 0; i < PI_MAX_SEGMENTS; i++)
        if (stage->outputs[i] == node) return;
    facts_of(f, node)->wanted_aside = true;
    for (int i = 0; i < node->input_count; i++) want(f, node->inputs[i]);
}

int pi_fuse(const pi_graph *graph, const bool *watched, pi_stage *stages, pi_call *call) {
    fusion f = {graph, pi_alloc((size_t)graph->node_count, sizeof(node_facts), call)};
    if (!f.facts) return 0;
    group_nodes(&f);
    for (int i = 0; i < graph->node_count; i++)
        if (watched[i]) want(&f, &graph->nodes[i]);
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
