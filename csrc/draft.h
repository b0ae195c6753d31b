/* Guesses at a sequence's next tokens. The engine checks them all in one step, and keeps those that the sampler would
 * have chosen anyway, so a guess changes only the speed. */
#pragma once

#include "call.h"

#define PI_MAX_DRAFT 15

typedef struct {
    bool looks_up; /* in the sequence's own earlier tokens */
    int count;
    int32_t tokens[PI_MAX_DRAFT];
    int length, pause, failures; /* how bold the next look-up is, and how many steps go by before it */
} pi_draft;

/* If there is no draft yet, takes what followed the latest earlier run of the same last tokens. */
void pi_draft_look_up(pi_draft *draft, const int32_t *tokens, int count);

/* Ends a draft of which `tried` tokens were checked. */
void pi_draft_settle(pi_draft *draft, int tried, int accepted);
