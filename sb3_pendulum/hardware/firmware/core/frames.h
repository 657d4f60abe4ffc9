/* Framing: a payload and its CRC-16, encoded with COBS and ended by a zero byte. */
#ifndef FRAMES_H
#define FRAMES_H

#include <stdbool.h>

#include "protocol.h"

/* The CRC, the COBS code and the delimiter. */
#define FRAME_OVERHEAD_BYTES 4
#define TRANSMIT_BUFFER_BYTES 128

typedef struct {
    uint8_t bytes[sizeof(command_frame) + FRAME_OVERHEAD_BYTES];
    uint8_t length;
} frame_receiver;

typedef struct {
    uint8_t bytes[TRANSMIT_BUFFER_BYTES];
    uint8_t start;
    uint8_t length;
} frame_transmitter;

/* Returns true, and fills `command`, if `byte` completes an intact command of this protocol version. */
bool frames_receive_byte(frame_receiver *receiver, uint8_t byte, command_frame *command);

/* Queues a frame. One that does not fit is dropped whole, so that the control loop never waits for the port. */
void frames_queue_payload(frame_transmitter *transmitter, const void *payload, uint8_t length);

/* Moves up to `capacity` queued bytes to `bytes`, and returns their count. */
uint8_t frames_take_bytes(frame_transmitter *transmitter, uint8_t *bytes, uint8_t capacity);

#endif
