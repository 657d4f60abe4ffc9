#include "frames.h"

#include <string.h>

#define CRC_BYTES 2

/* CRC-16/CCITT-FALSE, with the polynomial 0x1021 applied to a byte at a time. */
static uint16_t compute_crc(const uint8_t *bytes, uint8_t length) {
    uint16_t crc = PROTOCOL_CRC_INITIAL_VALUE;
    for (uint8_t i = 0; i < length; i++) {
        uint16_t quotient = (uint8_t)(crc >> 8) ^ bytes[i];
        quotient ^= quotient >> 4;
        crc = (uint16_t)((crc << 8) ^ (quotient << 12) ^ (quotient << 5) ^ quotient);
    }
    return crc;
}

/* Each COBS code is the distance to the next one. Replacing all by zeros leaves the data from index 1. */
static bool decode_in_place(uint8_t *bytes, uint8_t length) {
    uint16_t index = 0;
    while (index < length) {
        uint8_t distance = bytes[index];
        bytes[index] = 0;
        index += distance;
    }
    return index == length;
}

bool frames_receive_byte(frame_receiver *receiver, uint8_t byte, command_frame *command) {
    if (byte != 0) {
        if (receiver->length < sizeof receiver->bytes) receiver->bytes[receiver->length++] = byte;
        return false;
    }
    uint8_t length = receiver->length;
    receiver->length = 0;
    if (length != 1 + sizeof *command + CRC_BYTES || !decode_in_place(receiver->bytes, length)) return false;
    /* The CRC of a payload followed by its big-endian CRC is 0. */
    if (compute_crc(receiver->bytes + 1, sizeof *command + CRC_BYTES) != 0) return false;
    memcpy(command, receiver->bytes + 1, sizeof *command);
    return command->version == PROTOCOL_VERSION && command->kind == FRAME_COMMAND;
}

void frames_queue_payload(frame_transmitter *transmitter, const void *payload, uint8_t length) {
    if (transmitter->length + length + FRAME_OVERHEAD_BYTES > TRANSMIT_BUFFER_BYTES) return;
    memmove(transmitter->bytes, transmitter->bytes + transmitter->start, transmitter->length);
    transmitter->start = 0;
    uint8_t *frame = transmitter->bytes + transmitter->length;
    memcpy(frame + 1, payload, length);
    uint16_t crc = compute_crc(frame + 1, length);
    uint8_t end = (uint8_t)(1 + length + CRC_BYTES);
    frame[0] = 0;
    frame[end - 2] = (uint8_t)(crc >> 8);
    frame[end - 1] = (uint8_t)crc;
    frame[end] = 0;
    transmitter->length = (uint8_t)(transmitter->length + end + 1);
    for (uint8_t index = end, next_zero = end; index-- > 0;) {
        if (frame[index] != 0) continue;
        frame[index] = (uint8_t)(next_zero - index);
        next_zero = index;
    }
}

uint8_t frames_take_bytes(frame_transmitter *transmitter, uint8_t *bytes, uint8_t capacity) {
    uint8_t count = transmitter->length < capacity ? transmitter->length : capacity;
    memcpy(bytes, transmitter->bytes + transmitter->start, count);
    transmitter->start = (uint8_t)(transmitter->start + count);
    transmitter->length = (uint8_t)(transmitter->length - count);
    return count;
}
