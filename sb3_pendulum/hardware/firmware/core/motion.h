/* The base's measured motion, the limits on the drive's command, and the stop. */
#ifndef MOTION_H
#define MOTION_H

#include <stdbool.h>

#include "protocol.h"

#define SECONDS_PER_MICROSECOND 1e-6f

typedef struct {
    float resolution; /* The position per count. */
    int32_t count;    /* The base's latest count. */
    int32_t center;   /* Its count in the middle of the range. */
    int8_t polarity;  /* 1 if a positive command increases the count, -1 if it decreases it, and 0 if unknown. */
    float position;   /* From `center`, with the sign of the count. */
    float speed;      /* Measured, with the sign of the count. */
    float set_speed;  /* The integral of an acceleration drive's command. */
    float command;    /* After all limits. */
    float sampled_command; /* `command` at the latest sample, from which the slew rate counts. */
} base_motion;

static inline float clip_magnitude(float value, float limit) {
    return value > limit ? limit : value < -limit ? -limit : value;
}

/* Takes the base's count, `seconds` after the previous one. */
void motion_measure_count(base_motion *motion, int32_t count, float seconds);

/* Sets `command` to `requested`, within the limits on command, speed, current and slew rate. */
void motion_set_command(base_motion *motion, float requested);

/* Advances the set speed of an acceleration drive by `seconds` under the present command. */
void motion_integrate_command(base_motion *motion, float seconds);

/* Whether a stop that starts at the next sample could end further than `limit` from the middle. */
bool motion_needs_stop(const base_motion *motion, float limit);

float motion_compute_stop_command(const base_motion *motion);

/* An upper bound on the seconds that a stop from the present speed takes. */
float motion_compute_stop_seconds(const base_motion *motion);

#endif
