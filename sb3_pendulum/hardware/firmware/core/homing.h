/* Homing finds the drive's polarity and the end switches, and then takes the base to the middle between them.
 * It assumes no sign of the motor or the encoder. Without switches, the middle is where it starts. */
#ifndef HOMING_H
#define HOMING_H

#include "motion.h"

typedef enum { HOMING_PROBE, HOMING_SEEK_LOW, HOMING_SEEK_HIGH, HOMING_CENTER, HOMING_DONE } homing_phase;

typedef struct {
    homing_phase phase;
    bool has_switches;
    uint32_t period_count;  /* Since the start of the phase. */
    uint32_t travel_counts; /* Between the switches, or 0 if that is not known. */
    uint16_t closed_count;  /* The periods for which the switches have been closed, until the latest one is left. */
    float extent;           /* The largest distance so far from the start or from the first switch. */
    float response;         /* The sum of the positions, weighted by the probe's pulses. */
    float position_error;   /* The integral of the speed loop's error. */
    float command;
} homing_state;

void homing_start(homing_state *homing, base_motion *motion, bool has_switches);

/* Call this once per sample. It sets `command`, and returns a FAULT_ code. */
uint8_t homing_step(homing_state *homing, base_motion *motion, bool is_switch_open);

#endif
