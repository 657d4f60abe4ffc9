#include "status_led.h"

#include "wiring_table.h"

constexpr uint16_t SHORT_FLASH_PERIODS = 0.15f * RIG_CONTROL_RATE;
constexpr uint16_t LONG_FLASH_PERIODS = 0.6f * RIG_CONTROL_RATE;
constexpr uint16_t GAP_PERIODS = 0.35f * RIG_CONTROL_RATE;
/* The pause is as long as this many flashes with their gaps. */
constexpr uint8_t PAUSE_FLASH_COUNT = 3;

void status_led_start() {
    if (STATUS_LED_PIN != NO_PIN) pinMode(STATUS_LED_PIN, OUTPUT);
}

void status_led_update(const firmware_state &firmware) {
    static uint8_t flash_index;
    static uint16_t period_index;
    if (STATUS_LED_PIN == NO_PIN) return;
    bool is_controller_fault = firmware.fault == FAULT_CONTROLLER;
    uint8_t code = is_controller_fault ? firmware.controller_fault : firmware.fault;
    uint16_t flash_periods = is_controller_fault ? LONG_FLASH_PERIODS : SHORT_FLASH_PERIODS;
    bool is_drive_on = firmware.state != STATE_OFF;
    if (is_drive_on) {
        /* A code starts with its pause. */
        flash_index = code;
        period_index = 0;
    } else if (++period_index >= flash_periods + GAP_PERIODS) {
        period_index = 0;
        if (++flash_index >= code + PAUSE_FLASH_COUNT) flash_index = 0;
    }
    digitalWrite(STATUS_LED_PIN, is_drive_on || (flash_index < code && period_index < flash_periods) ? HIGH : LOW);
}
