#include "main_loop.h"

#include "board.h"
#include "drive.h"
#include "sensors.h"
#include "status_led.h"

constexpr uint32_t AUTOMATIC_START_MILLISECONDS = 5000;
/* These bound the time of a pass, so that the port delays a sample only briefly. */
constexpr uint8_t MAX_RECEIVED_BYTES = sizeof(command_frame) + FRAME_OVERHEAD_BYTES;
constexpr uint8_t MAX_SENT_BYTES = 48;

static firmware_state firmware;

static void reset_core() { firmware_init(&firmware, micros(), END_SWITCH_PIN != NO_PIN, AS5600_MASK >> 1); }

/* True once after power-up on a board without a button, unless a PC has taken over by then. */
static bool is_automatic_start_due() {
    static bool is_pending = RIG_HAS_CONTROLLER && START_BUTTON_PIN == NO_PIN;
    if (!is_pending || millis() < AUTOMATIC_START_MILLISECONDS) return false;
    is_pending = false;
    return firmware.fault == FAULT_RESET;
}

static void receive_bytes(uint32_t now) {
    for (uint8_t count = 0; count < MAX_RECEIVED_BYTES; count++) {
        int value = Serial.read();
        if (value < 0) return;
        firmware_receive_byte(&firmware, now, value);
    }
}

static void take_sample(uint32_t now) {
    static int32_t counts[ENCODER_COUNT];
    uint8_t flags = sensors_read_inputs(counts);
    if (is_automatic_start_due()) flags |= INPUT_BUTTON_PRESSED;
    firmware_process_sample(&firmware, now, counts, flags);
    status_led_update(firmware);
}

static void send_bytes() {
    uint8_t bytes[MAX_SENT_BYTES];
    int capacity = Serial.availableForWrite();
    uint8_t count = firmware_take_bytes(&firmware, bytes, constrain(capacity, 0, MAX_SENT_BYTES));
    if (count > 0) Serial.write(bytes, count);
}

void main_loop_start() {
    drive_start();
    sensors_start();
    status_led_start();
    Serial.begin(BAUD_RATE);
    board_start();
    reset_core();
}

void main_loop_run_pass() {
    uint32_t now = micros();
    /* A sample that is due comes first, so that its readings are those of `now`. */
    if (firmware_is_sample_due(&firmware, now)) {
        take_sample(now);
        now = micros();
    }
    receive_bytes(now);
    /* After a hang, the drive has stopped without the core's knowledge, and must not get its old output again. */
    if (board_poll()) {
        reset_core();
        return;
    }
    drive_output output;
    firmware_update_output(&firmware, now, &output);
    drive_apply_output(output);
    send_bytes();
}
