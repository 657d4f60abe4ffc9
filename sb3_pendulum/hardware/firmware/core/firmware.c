#include "firmware.h"

#include <math.h>
#include <string.h>

#define DESCRIPTION_INTERVAL_MICROSECONDS 100000ul
/* A command that answers an older sample is ignored. */
#define MAX_COMMAND_AGE_MICROSECONDS (3ul * RIG_TIMEOUT_MICROSECONDS)
/* A stop ends within this fraction of the distance from the middle to an end. The controller keeps within 0.95. */
#define TRAVEL_FRACTION 0.98f
/* A command's resolution may differ from the firmware's by up to this factor, as by a wrong setting of microsteps. */
#define MAX_RESOLUTION_FACTOR 64.0f
/* A sample is late if its period exceeds the nominal one by half. This many more late than punctual are a fault. */
#define MAX_LATE_COUNT 20
#define DEBOUNCE_PERIODS ((uint16_t)(0.1f * RIG_CONTROL_RATE))
#define CONTROLLER_BRAKING_PERIODS ((uint16_t)(RIG_CONTROLLER_BRAKING_SECONDS * RIG_CONTROL_RATE))

static bool has_passed(uint32_t now, uint32_t time) { return (int32_t)(now - time) >= 0; }

static bool is_active(const firmware_state *firmware) {
    return firmware->state == STATE_HOMING || firmware->state == STATE_RUNNING;
}

void firmware_init(firmware_state *firmware, uint32_t now, bool has_switches, uint16_t absolute_mask) {
    memset(firmware, 0, sizeof *firmware);
    /* A host that was running before a reset must not start the drive again before it has seen that reset. */
    firmware->fault = FAULT_RESET;
    firmware->has_switches = has_switches;
    firmware->absolute_mask = absolute_mask;
    firmware->next_sample_time = now;
    firmware->sample_time = now - RIG_PERIOD_MICROSECONDS;
    firmware->output_time = now;
    firmware->description_time = now - DESCRIPTION_INTERVAL_MICROSECONDS;
    firmware->answered_time = now - 1;
    firmware->motion.resolution = RIG_POSITION_RESOLUTION;
#if RIG_HAS_CONTROLLER
    /* A button that is held from the start counts as a press, so that a rig without one can start by itself. */
    firmware->released_count = DEBOUNCE_PERIODS;
#endif
}

static void advance_output(firmware_state *firmware, uint32_t now) {
    motion_integrate_command(&firmware->motion, SECONDS_PER_MICROSECOND * (float)(now - firmware->output_time));
    firmware->output_time = now;
}

static void start_homing(firmware_state *firmware, bool is_autonomous) {
    firmware->state = STATE_HOMING;
    firmware->fault = FAULT_NONE;
    firmware->controller_fault = 0;
    firmware->is_autonomous = is_autonomous;
    firmware->requested_command = 0;
    if (is_autonomous) firmware->motion.resolution = RIG_POSITION_RESOLUTION;
    homing_start(&firmware->homing, &firmware->motion, firmware->has_switches);
#if RIG_HAS_CONTROLLER
    firmware->braking_count = 0;
    controller_reset(&firmware->controller);
#endif
}

static void begin_braking(firmware_state *firmware, uint32_t now, uint8_t fault) {
    firmware->state = STATE_STOPPING;
    firmware->fault = fault;
    firmware->stop_deadline = now + (uint32_t)(motion_compute_stop_seconds(&firmware->motion) * 1e6f);
    motion_set_command(&firmware->motion, motion_compute_stop_command(&firmware->motion));
}

static bool is_command_valid(const firmware_state *firmware, uint32_t now, const command_frame *command) {
    float factor = command->position_resolution * (1 / RIG_POSITION_RESOLUTION);
    /* These comparisons are false for NaN. */
    if (!(fabsf(command->command) < INFINITY)) return false;
    if (!(factor <= MAX_RESOLUTION_FACTOR && factor >= 1 / MAX_RESOLUTION_FACTOR)) return false;
    if (now - command->time > MAX_COMMAND_AGE_MICROSECONDS) return false;
    /* Only a stop may answer a sample for the second time. */
    if (command->request == REQUEST_STOP) return has_passed(command->time, firmware->answered_time);
    return command->request == REQUEST_RUN && !has_passed(firmware->answered_time, command->time);
}

void firmware_receive_byte(firmware_state *firmware, uint32_t now, uint8_t byte) {
    command_frame command;
    if (!frames_receive_byte(&firmware->receiver, byte, &command) || !is_command_valid(firmware, now, &command)) return;
    advance_output(firmware, now);
    firmware->command_sequence = command.sequence;
    firmware->answered_time = command.time;
    firmware->arrival_time = now;
    firmware->round_trip = now - command.time;
    if (command.request == REQUEST_STOP) {
        if (is_active(firmware)) begin_braking(firmware, now, FAULT_NONE);
        if (firmware->state == STATE_OFF) firmware->fault = FAULT_NONE;
    } else if (firmware->state == STATE_OFF && firmware->fault == FAULT_NONE) {
        start_homing(firmware, false);
    } else if (firmware->state == STATE_RUNNING && !firmware->is_autonomous) {
        firmware->requested_command = command.command;
        motion_set_command(&firmware->motion, command.command);
    }
    if (is_active(firmware) && !firmware->is_autonomous) firmware->motion.resolution = command.position_resolution;
}

bool firmware_is_sample_due(const firmware_state *firmware, uint32_t now) {
    return has_passed(now, firmware->next_sample_time);
}

/* Returns the seconds since the previous sample. */
static float update_schedule(firmware_state *firmware, uint32_t now) {
    uint32_t period = now - firmware->sample_time;
    firmware->sample_time = now;
    firmware->next_sample_time += RIG_PERIOD_MICROSECONDS;
    /* Missed samples are skipped, and not taken in a burst. */
    if (has_passed(now + RIG_PERIOD_MICROSECONDS / 2, firmware->next_sample_time)) {
        firmware->next_sample_time = now + RIG_PERIOD_MICROSECONDS;
    }
    if (period <= RIG_PERIOD_MICROSECONDS * 3ul / 2) {
        if (firmware->late_count > 0) firmware->late_count--;
    } else if (firmware->late_count < MAX_LATE_COUNT) {
        firmware->late_count++;
    }
    /* This keeps the comparison of times valid after a long silence. */
    if (now - firmware->answered_time > MAX_COMMAND_AGE_MICROSECONDS) {
        firmware->answered_time = now - MAX_COMMAND_AGE_MICROSECONDS;
    }
    return SECONDS_PER_MICROSECOND * (float)period;
}

static uint8_t detect_fault(const firmware_state *firmware, uint8_t flags) {
    if (flags & INPUT_SENSOR_FAILED) return FAULT_SENSOR;
    if (firmware->late_count == MAX_LATE_COUNT) return FAULT_OVERRUN;
    if (firmware->state == STATE_HOMING) return FAULT_NONE;
    if (flags & INPUT_SWITCH_OPEN) return FAULT_END_SWITCH;
    if (!RIG_HAS_ENDS) return FAULT_NONE;
    float range = RIG_POSITION_RANGE;
    if (firmware->has_switches) range = firmware->motion.resolution * (float)firmware->homing.travel_counts;
    return motion_needs_stop(&firmware->motion, TRAVEL_FRACTION / 2 * range) ? FAULT_TRAVEL_LIMIT : FAULT_NONE;
}

#if RIG_HAS_CONTROLLER
static void process_button(firmware_state *firmware, uint32_t now, bool is_pressed) {
    if (is_pressed && firmware->released_count == DEBOUNCE_PERIODS) {
        if (is_active(firmware)) begin_braking(firmware, now, FAULT_NONE);
        if (firmware->state == STATE_OFF) start_homing(firmware, true);
    }
    if (is_pressed) firmware->released_count = 0;
    if (!is_pressed && firmware->released_count < DEBOUNCE_PERIODS) firmware->released_count++;
}

static uint8_t step_controller(firmware_state *firmware, const sample_frame *sample, float period) {
    static const float count_sizes[] = RIG_COUNT_SIZES;
    float readings[CONTROLLER_READINGS];
    for (uint8_t i = 0; i < CONTROLLER_READINGS; i++) readings[i] = count_sizes[i] * (float)sample->counts[i];
    readings[0] += RIG_POSITION_ZERO;
    controller_set_period(&firmware->controller, period);
    int fault = controller_step(&firmware->controller, readings, &firmware->requested_command);
    firmware->controller_fault = (uint8_t)fault;
    if (fault == 0) return FAULT_NONE;
    return firmware->braking_count++ < CONTROLLER_BRAKING_PERIODS ? FAULT_NONE : FAULT_CONTROLLER;
}
#endif

/* Sets the command for homing or running, and returns a FAULT_ code. */
static uint8_t step_active_state(firmware_state *firmware, const sample_frame *sample, float period, uint8_t flags) {
    uint8_t fault = detect_fault(firmware, flags);
    if (fault != FAULT_NONE) return fault;
    if (firmware->state == STATE_HOMING) {
        fault = homing_step(&firmware->homing, &firmware->motion, flags & INPUT_SWITCH_OPEN);
        if (firmware->homing.phase == HOMING_DONE) firmware->state = STATE_RUNNING;
        firmware->requested_command = firmware->homing.command;
    }
#if RIG_HAS_CONTROLLER
    else if (firmware->is_autonomous) {
        fault = step_controller(firmware, sample, period);
    }
#else
    (void)sample;
    (void)period;
#endif
    motion_set_command(&firmware->motion, firmware->requested_command);
    return fault;
}

static void step_stop(firmware_state *firmware, uint32_t now) {
    motion_set_command(&firmware->motion, motion_compute_stop_command(&firmware->motion));
    if (!has_passed(now, firmware->stop_deadline)) return;
    firmware->state = STATE_OFF;
    firmware->motion.command = 0;
    firmware->motion.set_speed = 0;
}

static void queue_description(firmware_state *firmware, uint32_t now) {
    uint8_t features = RIG_HAS_CONTROLLER ? FEATURE_CONTROLLER : 0;
    if (firmware->has_switches) features |= FEATURE_END_SWITCHES;
    description_frame description = {
        .version = PROTOCOL_VERSION,
        .kind = FRAME_DESCRIPTION,
        .sequence = firmware->sequence,
        .time = now,
        .base = RIG_BASE,
        .drive = RIG_DRIVE,
        .link_count = RIG_LINK_COUNT,
        .features = features,
        .polarity = firmware->motion.polarity,
        .absolute_mask = firmware->absolute_mask,
        .control_rate = RIG_CONTROL_RATE,
        .max_command = RIG_MAX_COMMAND,
        .max_speed = RIG_MAX_SPEED,
        .position_range = RIG_HAS_ENDS ? RIG_POSITION_RANGE : 0,
        .travel_counts = firmware->homing.travel_counts,
    };
    frames_queue_payload(&firmware->transmitter, &description, sizeof description);
    firmware->description_time = now;
}

void firmware_process_sample(firmware_state *firmware, uint32_t now, const int32_t *counts, uint8_t flags) {
    base_motion *motion = &firmware->motion;
    advance_output(firmware, now);
    float period = update_schedule(firmware, now);
    if (!firmware->has_sample) motion->count = counts[0];
    firmware->has_sample = true;
    motion_measure_count(motion, counts[0], period);

    sample_frame sample = {
        .version = PROTOCOL_VERSION,
        .kind = FRAME_SAMPLE,
        .sequence = ++firmware->sequence,
        .time = now,
        .command_sequence = firmware->command_sequence,
        .round_trip = firmware->round_trip,
        .command = motion->command,
    };
    sample.counts[0] = (int32_t)((uint32_t)counts[0] - (uint32_t)motion->center);
    for (uint8_t i = 1; i <= RIG_LINK_COUNT; i++) sample.counts[i] = counts[i];

    if (is_active(firmware)) {
        uint8_t fault = step_active_state(firmware, &sample, period, flags);
        if (fault != FAULT_NONE) begin_braking(firmware, now, fault);
    } else if (firmware->state == STATE_STOPPING) {
        step_stop(firmware, now);
    }
#if RIG_HAS_CONTROLLER
    process_button(firmware, now, flags & INPUT_BUTTON_PRESSED);
#endif

    sample.state = firmware->state;
    sample.fault = firmware->fault;
    sample.controller_fault = firmware->controller_fault;
    /* The sample comes first, so that the description does not delay its answer. */
    frames_queue_payload(&firmware->transmitter, &sample, sizeof sample);
    if (now - firmware->description_time >= DESCRIPTION_INTERVAL_MICROSECONDS) queue_description(firmware, now);
}

void firmware_update_output(firmware_state *firmware, uint32_t now, drive_output *output) {
    advance_output(firmware, now);
    if (is_active(firmware) && !firmware->is_autonomous && now - firmware->arrival_time > RIG_TIMEOUT_MICROSECONDS) {
        begin_braking(firmware, now, FAULT_TIMEOUT);
    }
    output->action = firmware->motion.command * (1 / RIG_MAX_COMMAND);
    output->counts_per_second = 0;
    if (RIG_DRIVE == DRIVE_ACCELERATION) {
        output->counts_per_second = firmware->motion.set_speed / firmware->motion.resolution;
    }
    output->is_enabled = firmware->state != STATE_OFF;
}

uint8_t firmware_take_bytes(firmware_state *firmware, uint8_t *bytes, uint8_t capacity) {
    return frames_take_bytes(&firmware->transmitter, bytes, capacity);
}
