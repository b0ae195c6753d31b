#include "engine.h"

#include <inttypes.h>
#include <stdlib.h>

#include "platform.h"

#define MOST_PAIRS (1 << 24) /* of a row and a position that it attends to, so that no kernel runs for long */

static pi_program *compile(pi_engine *engine, pi_plan *plan, pi_plan_options options, pi_call *call) {
    const pi_backend *backend = engine->device->backend;
    options.stores_members = backend->stores_members;
    return pi_plan_create(plan, &engine->graph, &options, call) ? backend->compile(engine->device, plan, call) : NULL;
}

bool pi_engine_watch(pi_engine *engine, pi_watch *watch, pi_call *call) {
    if (engine->program != engine->serving) engine->device->backend->discard(engine->device, engine->program);
    pi_plan_free(&engine->watched_plan);
    engine->program = engine->serving;
    engine->watch = NULL;
    if (!watch) return true;
    const pi_plan_options *options = &watch->options;
    bool is_served = options->max_kept_rows <= engine->serving_plan.max_kept_rows && !options->guard_floats;
    for (int n = 0; n < engine->graph.node_count - 1; n++) is_served &= !pi_marks_of(options, n);
    pi_program *program = is_served ? engine->serving : compile(engine, &engine->watched_plan, *options, call);
    if (!program) return false;
    engine->program = program;
    engine->watch = watch;
    return true;
}

static bool prepare(pi_engine *engine, pi_call *call) {
    pi_step *step = &engine->step;
    step->rows = pi_alloc(PI_MAX_ROWS, sizeof *step->rows, call);
    step->runs = pi_alloc(PI_MAX_KEPT_ROWS, sizeof *step->runs, call);
    step->kept = pi_alloc(PI_MAX_ROWS, sizeof *step->kept, call);
    step->rotations = pi_alloc(PI_MAX_ROWS * (size_t)engine->graph.rotation_width, sizeof(float), call);
    size_t tokens = (size_t)pi_logits_node(&engine->graph)->width;
    engine->scratch =
        (pi_sampler_scratch){pi_alloc(tokens, sizeof(pi_candidate), call), pi_alloc(tokens, sizeof(float), call),
                             pi_alloc(tokens, sizeof(int32_t), call)};
    if (call->status != PI_OK || !engine->device->backend->load(engine->device, &engine->graph, call)) return false;
    pi_plan_options options = {.max_rows = PI_MAX_ROWS, .max_kept_rows = PI_MAX_KEPT_ROWS};
    engine->program = engine->serving = compile(engine, &engine->serving_plan, options, call);
    return engine->program != NULL;
}

pi_engine *pi_engine_create(pi_graph *graph, pi_device *device, int context, pi_call *call) {
    pi_engine *engine = pi_alloc(1, sizeof *engine, call);
    if (!engine) {
        device->backend->close(device);
        pi_graph_free(graph);
        return NULL;
    }
    engine->graph = *graph;
    engine->device = engine->pages.device = device;
    engine->pages.graph = &engine->graph;
    engine->context = PI_MIN(context, PI_MAX_CONTEXT);
    if (prepare(engine, call)) return engine;
    pi_engine_destroy(engine);
    return NULL;
}

void pi_engine_destroy(pi_engine *engine) {
    pi_device *device = engine->device;
    pi_engine_watch(engine, NULL, NULL);
    if (engine->serving) device->backend->discard(device, engine->serving);
    pi_page_pool_free(&engine->pages);
    device->backend->close(device);
    pi_plan_free(&engine->serving_plan);
    pi_graph_free(&engine->graph);
    free(engine->step.rows);
    free(engine->step.runs);
    free(engine->step.kept);
    free((void *)engine->step.pages);
    free(engine->step.rotations);
    free(engine->scratch.candidates);
    free(engine->scratch.logits);
    free(engine->scratch.counts);
    free(engine);
}

bool pi_enqueue(const pi_engine *engine, pi_sequence *sequence, const int32_t *tokens, int64_t count, pi_call *call) {
    if (count == 0) return pi_fail(call, PI_BAD_INPUT, "there are no tokens to run: the prompt is empty");
    if (sequence->token_count + count > engine->context)
        return pi_fail(call, PI_CONTEXT_FULL, "%" PRId64 " tokens don't fit in the context of %d",
                       sequence->token_count + count, engine->context);
    for (int i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= engine->graph.vocabulary)
            return pi_fail(call, PI_BAD_INPUT, "token id %d is out of range: the vocabulary has %d tokens", tokens[i],
                           engine->graph.vocabulary);
    return pi_sequence_append(sequence, tokens, (int)count, call);
}

static int waiting(const pi_sequence *sequence) { return sequence->token_count - sequence->cached; }

static int next_rows(const pi_sequence *sequence, int room) {
    return PI_MIN(PI_MIN(waiting(sequence), room), PI_MAX(MOST_PAIRS / (sequence->cached + 1), 1));
}

static void begin_step(pi_step *step, bool sieved) {
    step->row_count = step->run_count = step->kept_count = step->page_count = 0;
    step->sieved = sieved;
}

/* Adds the sequence's next `count` tokens to the step, and keeps the last `kept` of those rows. Its draft comes after
 * the tokens that are waiting. */
static bool add_rows(pi_engine *engine, pi_sequence *sequence, int count, int kept, pi_call *call) {
    pi_step *step = &engine->step;
    if (!pi_sequence_grow(sequence, &engine->pages, count, call) ||
        !pi_reserve((void *)&step->pages, &engine->step_page_capacity, step->page_count + sequence->page_count,
                    sizeof(pi_page *), call))
        return false;
    step->runs[step->run_count++] = (pi_run){step->row_count, count};
    for (int i = 0; i < count; i++) {
        int row = step->row_count++, position = sequence->cached + i;
        int32_t token =
            i < waiting(sequence) ? sequence->tokens[position] : sequence->draft.tokens[i - waiting(sequence)];
        step->rows[row] = (pi_row){token, position, sequence->id, step->page_count};
        pi_graph_rotations(&engine->graph, position, step->rotations + (size_t)row * engine->graph.rotation_width);
        if (i >= count - kept) step->kept[step->kept_count++] = row;
    }
    for (int i = 0; i < sequence->page_count; i++) step->pages[step->page_count++] = sequence->pages[i];
    return true;
}

static bool run_step(pi_engine *engine, pi_call *call) {
    pi_step *step = &engine->step;
    if (!pi_keep_going(call, 0)) return false;
    if (engine->watch) return pi_run_watched(engine->watch, engine->device, engine->program, step, call);
    step->first_stage = 0;
    step->end_stage = engine->program->plan->stage_count;
    return engine->device->backend->run(engine->device, engine->program, step, call);
}

bool pi_feed(pi_engine *engine, pi_sequence *sequence, float *logits, pi_call *call) {
    const pi_plan *plan = engine->program->plan;
    while (waiting(sequence)) {
        int count = next_rows(sequence, logits ? plan->max_rows : plan->max_kept_rows);
        begin_step(&engine->step, false);
        if (!add_rows(engine, sequence, count, logits ? count == waiting(sequence) : count, call) ||
            !run_step(engine, call))
            return false;
        sequence->cached += count;
    }
    if (!logits) return true;
    const pi_node *node = pi_logits_node(&engine->graph);
    memcpy(logits, pi_exported(engine->program, node), (size_t)node->width * sizeof *logits);
    return pi_all_finite(logits, node->width) || pi_fail(call, PI_NOT_FINITE, "the logits are not finite");
}

static bool is_eos(const pi_batch *batch, int32_t token) {
    for (int i = 0; i < batch->eos_count; i++)
        if (batch->eos_tokens[i] == token) return true;
    return false;
}

static bool extend(pi_engine *engine, const pi_batch *batch, pi_sequence *sequence, int kept_row, pi_call *call) {
    const pi_node *node = pi_logits_node(&engine->graph);
    const float *logits = pi_exported(engine->program, node) + (size_t)kept_row * node->width;
    const float *maxima = engine->program->block_maxima;
    pi_logits row = {logits, node->width,
                     maxima ? maxima + (size_t)kept_row * PI_CEIL_DIV(node->width, PI_SIEVE_BLOCK) : NULL};
    int32_t token = pi_sample(&sequence->sampler, row, sequence->tokens, sequence->token_count, &engine->scratch);
    if (token >= engine->graph.vocabulary) return pi_fail(call, PI_BAD_MODEL, "token %d has no embedding", token);
    if (token < 0) {
        sequence->stop = PI_STOP_NOT_FINITE;
    } else if (!sequence->ignore_eos && is_eos(batch, token)) {
        sequence->stop = PI_STOP_EOS;
    } else {
        if (sequence->logprobs_each) {
            int count = sequence->logprob_count;
            if (!pi_reserve((void *)&sequence->logprobs, &sequence->logprob_capacity, count + sequence->logprobs_each,
                            sizeof(pi_candidate), call))
                return false;
            pi_log_probabilities(logits, node->width, token, sequence->logprobs_each - 1, sequence->logprobs + count);
            sequence->logprob_count += sequence->logprobs_each;
        }
        if (!pi_sequence_append(sequence, &token, 1, call)) return false;
        if (sequence->token_count > engine->context) sequence->stop = PI_STOP_CONTEXT;
        if (--sequence->tokens_left == 0) sequence->stop = PI_STOP_LENGTH;
    }
    if (sequence->stop != PI_RUNNING && !sequence->keeps_cache) pi_sequence_release(sequence, &engine->pages);
    return true;
}

/* How many guessed tokens the step can check. A recurrent state couldn't forget the wrong ones. */
static int draft_rows(const pi_engine *engine, pi_sequence *sequence) {
    if (waiting(sequence) != 1 || sequence->sampler.penalties.allowed || engine->watch ||
        engine->graph.uses_pages[PI_PAGE_STATE])
        return 0;
    pi_draft_look_up(&sequence->draft, sequence->tokens, sequence->token_count);
    return PI_MIN(sequence->draft.count, PI_MIN(sequence->tokens_left - 1, engine->context - sequence->token_count));
}

/* Samples from the sequence's kept rows for as long as they follow from the tokens that are sampled. */
static bool take_rows(pi_engine *engine, const pi_batch *batch, pi_sequence *sequence, int kept_row, int guessed,
                      pi_call *call) {
    int accepted = 0;
    while (extend(engine, batch, sequence, kept_row + accepted, call) && sequence->stop == PI_RUNNING &&
           accepted < guessed && sequence->tokens[sequence->token_count - 1] == sequence->draft.tokens[accepted]) {
        sequence->cached++;
        accepted++;
    }
    pi_draft_settle(&sequence->draft, guessed, accepted);
    return call->status == PI_OK;
}

static bool has_work(const pi_sequence *sequence) { return sequence->stop == PI_RUNNING && waiting(sequence); }

/* Earlier sequences come first, so later ones take cache memory only when there is room for them in a step.
 * Drafts pay only while the step waits on memory, so only a sequence that is alone has them. */
static bool generate_step(pi_engine *engine, const pi_batch *batch, pi_call *call) {
    pi_step *step = &engine->step;
    pi_sequence *members[PI_MAX_KEPT_ROWS];
    int member_count = 0, most_rows = engine->program->plan->max_rows, running = 0, guessed = 0;
    int most_members = PI_MIN(engine->program->plan->max_kept_rows, PI_MAX_KEPT_ROWS);
    for (int i = 0; i < batch->count; i++) running += has_work(batch->sequences[i]);
    begin_step(step, !engine->watch);
    for (int i = 0; i < batch->count && member_count < most_members && step->row_count < most_rows; i++) {
        pi_sequence *sequence = batch->sequences[i];
        if (!has_work(sequence)) continue;
        if (running == 1) guessed = draft_rows(engine, sequence);
        int count = next_rows(sequence, most_rows - step->row_count);
        if (!add_rows(engine, sequence, count + guessed, (count == waiting(sequence)) + guessed, call)) return false;
        members[member_count++] = sequence;
        step->sieved &= !sequence->logprobs_each &&
                        pi_takes_sieved_logits(&sequence->sampler, pi_logits_node(&engine->graph)->width);
    }
    if (member_count == 0 || !run_step(engine, call)) return false;
    for (int i = 0, kept_row = 0; i < member_count; i++) {
        members[i]->cached += step->runs[i].count - guessed;
        if (!waiting(members[i]) && !take_rows(engine, batch, members[i], kept_row++, guessed, call)) return false;
    }
    return true;
}

bool pi_generate(pi_engine *engine, const pi_batch *batch, pi_call *call) {
    double deadline = pi_seconds() + batch->seconds;
    while (generate_step(engine, batch, call) && pi_seconds() < deadline) continue;
    return call->status == PI_OK;
}
