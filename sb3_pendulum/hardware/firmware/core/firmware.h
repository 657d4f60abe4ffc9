/* The firmware's portable core. It knows no board: the caller gives it the clock, the readings and the received bytes,
 * and applies its output. Every `now` is a clock in microseconds, which may wrap.
 *
 * Call all of these from one thread, and never from an interrupt. In each pass of the main loop:
 *   1. firmware_receive_byte, for each byte that has arrived
 *   2. firmware_process_sample, if firmware_is_sample_due
 *   3. firmware_update_output, and apply the result to the drive
 *   4. firmware_take_bytes, for as many bytes as the port takes without blocking
 */
#ifndef FIRMWARE_H
#define FIRMWARE_H

#include "frames.h"
#include "homing.h"
#include "motion.h"
#if RIG_HAS_CONTROLLER
#include "controller.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    float action;            /* The command as a fraction of the full one, from -1 to 1. */
    float counts_per_second; /* For an acceleration drive: its speed, with the sign of the commands. */
    bool is_enabled;         /* If false, switch the drive off. */
} drive_output;

typedef struct {
    uint8_t state; /* A STATE_ code. */
    uint8_t fault; /* A FAULT_ code. */
    uint8_t controller_fault;
    bool has_switches;
    bool is_autonomous; /* The board's own controller has the drive, and no commands are expected. */
    uint16_t absolute_mask;
    uint16_t sequence;
    uint16_t command_sequence;
    uint32_t next_sample_time;
    uint32_t sample_time;
    uint32_t output_time;
    uint32_t description_time;
    uint32_t answered_time; /* Of the sample that the latest command answers. */
    uint32_t arrival_time;  /* Of the latest command. */
    uint32_t round_trip;
    uint32_t stop_deadline;
    uint8_t late_count; /* Rises with each late sample, and falls with each punctual one. */
    bool has_sample;
    float requested_command;
    base_motion motion;
    homing_state homing;
    frame_receiver receiver;
    frame_transmitter transmitter;
#if RIG_HAS_CONTROLLER
    uint16_t released_count; /* The samples since the button was last pressed, up to its debounce time. */
    uint16_t braking_count;  /* The samples since the controller's fault. */
    controller_state controller;
#endif
} firmware_state;

/* Bit i of `absolute_mask` is set if link i + 1 has an absolute encoder. The drive starts off. */
void firmware_init(firmware_state *firmware, uint32_t now, bool has_switches, uint16_t absolute_mask);

void firmware_receive_byte(firmware_state *firmware, uint32_t now, uint8_t byte);

bool firmware_is_sample_due(const firmware_state *firmware, uint32_t now);

/* `counts` has the base's count and then each link's, unwrapped. `flags` has the INPUT_ bits of protocol.h. */
void firmware_process_sample(firmware_state *firmware, uint32_t now, const int32_t *counts, uint8_t flags);

void firmware_update_output(firmware_state *firmware, uint32_t now, drive_output *output);

/* Moves up to `capacity` bytes for the port to `bytes`, and returns their count. */
uint8_t firmware_take_bytes(firmware_state *firmware, uint8_t *bytes, uint8_t capacity);

#ifdef __cplusplus
}
#endif

#endif
