#include "homing.h"

#include <math.h>
#include <string.h>

/* The probe repeats eight pulses with a growing amplitude, until the base moves. Bit i is set if pulse i is negative.
 * These signs return the base to its start, and their correlation with a drift or a slope is 0. */
#define PROBE_SIGN_BITS 0x96u
#define PROBE_PERIODS (8ul * RIG_PROBE_PULSE_PERIODS)
#define PROBE_ROUND_COUNT 4
#define PROBE_AMPLITUDE_STEP (0.22f * RIG_MAX_COMMAND)
/* A free base gives a response of a third of its excursion. */
#define MIN_PROBE_RESPONSE (0.03f * RIG_PROBE_DISTANCE)
/* The speed loop has stalled at this command, and has diverged at this speed. */
#define STALL_COMMAND (0.8f * RIG_MAX_COMMAND)
#define MAX_SPEED (5.0f * RIG_HOMING_SPEED)
/* The probe itself may be faster, so the check of the speed waits this long. */
#define SPEED_CHECK_PERIODS ((uint32_t)(0.15f * RIG_CONTROL_RATE))
/* A switch has been left once it has been closed for this long. */
#define DEBOUNCE_PERIODS ((uint16_t)(1 + 0.04f * RIG_CONTROL_RATE))
/* It may stay open for this long after it was reached. */
#define RELEASE_PERIODS ((uint32_t)(4.0f * RIG_CONTROL_RATE))
/* The speed starts at this fraction, and grows by this multiple of the share of the range that has been covered. If
 * the resolution is far too fine, that share stays small, so the true speed at a switch stays moderate. */
#define INITIAL_SPEED_FRACTION 0.2f
#define SPEED_GROWTH 3.0f
#define PHASE_TIMEOUT_PERIODS ((uint32_t)((8.0f + 5.0f * RIG_POSITION_RANGE / RIG_HOMING_SPEED) * RIG_CONTROL_RATE))
/* The approach to the middle: its speed per distance in 1/s, and the distance at which it ends. */
#define CENTERING_RATE 3.0f
#define CENTER_TOLERANCE (0.01f * RIG_POSITION_RANGE)

static void enter_phase(homing_state *homing, homing_phase phase) {
    homing->phase = phase;
    homing->period_count = 0;
    homing->position_error = 0;
}

void homing_start(homing_state *homing, base_motion *motion, bool has_switches) {
    memset(homing, 0, sizeof *homing);
    homing->has_switches = has_switches;
    homing->closed_count = DEBOUNCE_PERIODS;
    motion->center = motion->count;
    motion->polarity = 0;
}

static uint8_t step_probe(homing_state *homing, base_motion *motion) {
    uint32_t round_index = homing->period_count / PROBE_PERIODS;
    uint32_t period_index = homing->period_count % PROBE_PERIODS;
    if (period_index == 0) {
        if (fabsf(homing->response) > MIN_PROBE_RESPONSE * PROBE_PERIODS) {
            motion->polarity = homing->response > 0 ? 1 : -1;
            enter_phase(homing, homing->has_switches ? HOMING_SEEK_LOW : HOMING_CENTER);
            homing->command = 0;
            return FAULT_NONE;
        }
        if (round_index == PROBE_ROUND_COUNT) return FAULT_NO_MOTION;
        homing->response = 0;
    }
    float sign = PROBE_SIGN_BITS >> (period_index / RIG_PROBE_PULSE_PERIODS) & 1u ? -1.0f : 1.0f;
    /* The position is the command's second integral, so it is in antiphase. */
    homing->response -= sign * motion->position;
    homing->command = sign * PROBE_AMPLITUDE_STEP * (float)(round_index + 1);
    return FAULT_NONE;
}

/* Advances the phase at a switch or in the middle. A switch counts only once the previous one has been left. */
static uint8_t update_phase(homing_state *homing, base_motion *motion, bool is_switch_open) {
    if (homing->closed_count < DEBOUNCE_PERIODS) {
        homing->closed_count = is_switch_open ? 0 : homing->closed_count + 1;
        return is_switch_open && homing->period_count > RELEASE_PERIODS ? FAULT_END_SWITCH : FAULT_NONE;
    }
    if (homing->phase == HOMING_CENTER) {
        if (fabsf(motion->position) < CENTER_TOLERANCE) enter_phase(homing, HOMING_DONE);
        return is_switch_open ? FAULT_END_SWITCH : FAULT_NONE;
    }
    if (!is_switch_open) return FAULT_NONE;
    homing->closed_count = 0;
    if (homing->phase == HOMING_SEEK_LOW) {
        motion->center = motion->count;
        enter_phase(homing, HOMING_SEEK_HIGH);
    } else {
        homing->travel_counts = (uint32_t)motion->count - (uint32_t)motion->center;
        motion->center = (int32_t)((uint32_t)motion->center + homing->travel_counts / 2);
        enter_phase(homing, HOMING_CENTER);
    }
    return FAULT_NONE;
}

static float compute_target_speed(homing_state *homing, const base_motion *motion) {
    if (fabsf(motion->position) > homing->extent) homing->extent = fabsf(motion->position);
    float fraction = INITIAL_SPEED_FRACTION + homing->extent * (SPEED_GROWTH / RIG_POSITION_RANGE);
    float speed = RIG_HOMING_SPEED * clip_magnitude(fraction, 1);
    if (homing->phase == HOMING_SEEK_LOW) return -speed;
    if (homing->phase == HOMING_SEEK_HIGH) return speed;
    return clip_magnitude(-CENTERING_RATE * motion->position, 2 * speed);
}

static uint8_t step_speed_loop(homing_state *homing, base_motion *motion, bool is_switch_open) {
    bool is_too_fast = fabsf(motion->speed) > MAX_SPEED || fabsf(motion->set_speed) > MAX_SPEED;
    if (is_too_fast && homing->period_count > SPEED_CHECK_PERIODS) {
        /* The polarity may be wrong, and then braking by it would accelerate the base. */
        motion->polarity = 0;
        return FAULT_HOMING_OVERSPEED;
    }
    float target_speed = compute_target_speed(homing, motion);
    float speed_error = target_speed - motion->speed;
    homing->position_error += speed_error * (1 / RIG_CONTROL_RATE);
    float holding_command = RIG_POSITION_GAIN * homing->position_error;
    if (fabsf(holding_command) > STALL_COMMAND) return FAULT_NO_MOTION;
    homing->command = motion->polarity * (holding_command + RIG_SPEED_GAIN * speed_error);
    /* The speed loop is soft, and there is little travel beyond a switch. */
    if (is_switch_open && motion->speed * target_speed < 0) homing->command += motion_compute_stop_command(motion);
    return homing->period_count > PHASE_TIMEOUT_PERIODS ? FAULT_HOMING_TIMEOUT : FAULT_NONE;
}

uint8_t homing_step(homing_state *homing, base_motion *motion, bool is_switch_open) {
    uint8_t fault;
    if (homing->phase == HOMING_PROBE) {
        fault = is_switch_open ? FAULT_END_SWITCH : step_probe(homing, motion);
    } else {
        fault = update_phase(homing, motion, is_switch_open);
        if (fault == FAULT_NONE) fault = step_speed_loop(homing, motion, is_switch_open);
    }
    homing->period_count++;
    return fault;
}
