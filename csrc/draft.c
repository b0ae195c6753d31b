#include "draft.h"

#define LEAST_MATCH 3
#define ENOUGH_MATCH 12
#define FIRST_LENGTH 3 /* with the token before them, these fill a tile that costs little more than one token */
#define MOST_FAILURES 5

void pi_draft_look_up(pi_draft *draft, const int32_t *tokens, int count) {
    if (!draft->looks_up || draft->count) return;
    if (draft->pause) {
        draft->pause--;
        return;
    }
    int longest = LEAST_MATCH - 1, next = 0;
    for (int end = count - 1; end > longest && longest < ENOUGH_MATCH; end--) {
        int match = 0;
        while (match < PI_MIN(end, ENOUGH_MATCH) && tokens[end - 1 - match] == tokens[count - 1 - match]) match++;
        if (match <= longest) continue;
        longest = match;
        next = end;
    }
    if (!next) return;
    draft->count = PI_MAX(draft->length, FIRST_LENGTH);
    for (int i = 0; i < draft->count; i++) /* past the end, the run repeats */
        draft->tokens[i] = tokens[next + i % (count - next)];
}

void pi_draft_settle(pi_draft *draft, int tried, int accepted) {
    draft->count = 0;
    if (!tried) return;
    draft->length = accepted == tried         ? PI_MIN(2 * tried + 1, PI_MAX_DRAFT)
                    : accepted > FIRST_LENGTH ? 2 * FIRST_LENGTH + 1
                                              : 0;
    draft->failures = accepted ? 0 : PI_MIN(draft->failures + 1, MOST_FAILURES);
    draft->pause = (1 << draft->failures) / 2;
}
