#include "motion.h"

#include <math.h>

/* The stop may take this multiple of the nominal braking time, and then this many of its time constants to settle. */
#define BRAKING_TIME_FACTOR 1.5f
#define SETTLING_TIME_CONSTANTS 10.0f
/* The seconds in which the slew rate allows the full command. */
#define RAMP_SECONDS (RIG_MAX_SLEW_RATE > 0 ? RIG_MAX_COMMAND / RIG_MAX_SLEW_RATE : 0.0f)
#define STOP_TIME_CONSTANT (RIG_STOP_SECONDS + RAMP_SECONDS / 2)

/* The speed with the sign of the commands, or 0 while that sign is unknown. */
static float get_drive_speed(const base_motion *motion) {
    return RIG_DRIVE == DRIVE_ACCELERATION ? motion->set_speed : motion->polarity * motion->speed;
}

void motion_measure_count(base_motion *motion, int32_t count, float seconds) {
    /* Unsigned differences stay right when a counter wraps. */
    float travel = motion->resolution * (float)(int32_t)((uint32_t)count - (uint32_t)motion->count);
    motion->speed = (RIG_SPEED_FILTER_SECONDS * motion->speed + travel) / (RIG_SPEED_FILTER_SECONDS + seconds);
    motion->position = motion->resolution * (float)(int32_t)((uint32_t)count - (uint32_t)motion->center);
    motion->count = count;
    motion->sampled_command = motion->command;
}

void motion_set_command(base_motion *motion, float requested) {
    float speed = get_drive_speed(motion);
    float command = requested;
    if (RIG_DRIVE == DRIVE_FORCE && RIG_MAX_SPEED > 0 && fabsf(speed) > RIG_MAX_SPEED && command * speed > 0) {
        command = 0;
    }
    if (RIG_MAX_CURRENT_COMMAND > 0) {
        float back_emf = speed * (RIG_MAX_SPEED > 0 ? RIG_MAX_COMMAND / RIG_MAX_SPEED : 0.0f);
        command = back_emf + clip_magnitude(command - back_emf, RIG_MAX_CURRENT_COMMAND);
    }
    if (RIG_MAX_SLEW_RATE > 0) {
        float change = command - motion->sampled_command;
        command = motion->sampled_command + clip_magnitude(change, RIG_MAX_SLEW_RATE / RIG_CONTROL_RATE);
    }
    motion->command = clip_magnitude(command, RIG_MAX_COMMAND);
}

void motion_integrate_command(base_motion *motion, float seconds) {
    if (RIG_DRIVE != DRIVE_ACCELERATION) return;
    motion->set_speed += motion->command * seconds;
    if (RIG_MAX_SPEED > 0) motion->set_speed = clip_magnitude(motion->set_speed, RIG_MAX_SPEED);
}

bool motion_needs_stop(const base_motion *motion, float limit) {
    float speed = motion->polarity * get_drive_speed(motion);
    float direction = speed < 0 ? -1.0f : 1.0f;
    float seconds = RIG_LATENCY_SECONDS + fabsf(speed) * (0.5f / RIG_DECELERATION);
    if (RIG_MAX_SLEW_RATE > 0) {
        float outward_command = direction * motion->polarity * motion->command;
        seconds += (outward_command + RIG_MAX_COMMAND) * (RAMP_SECONDS / 2 / RIG_MAX_COMMAND);
    }
    /* Below this speed the stop's command is proportional, so it brakes less. */
    float tail_speed = clip_magnitude(speed, RIG_MAX_ACCELERATION * RIG_STOP_SECONDS);
    return direction * (motion->position + speed * seconds + tail_speed * (RIG_STOP_SECONDS / 2)) > limit;
}

float motion_compute_stop_command(const base_motion *motion) {
    return get_drive_speed(motion) * (-RIG_MAX_COMMAND / RIG_MAX_ACCELERATION / STOP_TIME_CONSTANT);
}

float motion_compute_stop_seconds(const base_motion *motion) {
    float braking_seconds = fabsf(get_drive_speed(motion)) * (BRAKING_TIME_FACTOR / RIG_DECELERATION);
    return braking_seconds + SETTLING_TIME_CONSTANTS * STOP_TIME_CONSTANT;
}
