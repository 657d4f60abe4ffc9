/* A Mega or an Uno. Timer 1 makes the steps or the PWM, and timer 0, which also serves micros(), detects a hang.
 * The encoders have their own vectors, because attachInterrupt saves and restores twelve more registers per edge. */
#include "board.h"

#if BOARD_HAS_AVR_TIMERS

#include <util/atomic.h>

#include "drive.h"
#include "quadrature.h"

#ifdef __AVR_ATmega328P__
static_assert(IS_STEPPER || DRIVE_PIN == 9, "wiring.h: PWM_DIRECTION on an Uno needs DRIVE_PIN 9");
constexpr uint8_t get_interrupt_number(int pin) { return pin - 2; }
#define READ_INTERRUPT_PIN(pin) (PIND & _BV((pin) & 7))
#else
static_assert(IS_STEPPER || DRIVE_PIN == 11, "wiring.h: PWM_DIRECTION on a Mega needs DRIVE_PIN 11");
constexpr uint8_t get_interrupt_number(int pin) { return (pin < 18 ? pin + 2 : 21 - pin) & 7; }
#define READ_INTERRUPT_PIN(pin) (((pin) < 18 ? PINE : PIND) & _BV(get_interrupt_number(pin)))
#endif
static_assert(!count_pin_uses(0) && !count_pin_uses(1), "wiring.h: pins 0 and 1 are the serial port");

constexpr uint16_t STEP_PULSE_CYCLES = STEP_PULSE_MICROSECONDS * clockCyclesPerMicrosecond();
/* A shorter interval between steps would leave the main loop too little time. */
constexpr uint16_t MIN_STEP_CYCLES = 2 * (STEP_PULSE_CYCLES + 100);
/* A longer interval between steps is split into ticks, so that a new rate never waits for a slow step. */
constexpr uint16_t MAX_TICK_CYCLES = 8000;
/* The phase of one whole step. */
constexpr uint16_t STEP_PHASE = 0x8000;
/* The timer counts up and down, so that a duty cycle of 0 has no pulse at all. */
constexpr uint16_t PWM_TOP = F_CPU / 2 / PWM_FREQUENCY_HZ;
/* Timer 0 wraps after 256 counts of 64 cycles. */
constexpr uint16_t HANG_TICKS = RIG_TIMEOUT_MICROSECONDS / clockCyclesToMicroseconds(256 * 64ul);

static edge_counter counters[ENCODER_COUNT];
static volatile uint8_t *step_toggle_register;
static uint8_t step_pin_mask;
static volatile uint16_t step_phase;
static volatile uint16_t step_phase_increment;
static volatile int8_t step_direction = 1;
static volatile uint16_t pass_ticks;

/* The index of the encoder that has this interrupt, or ENCODER_COUNT. */
constexpr uint8_t find_encoder(uint8_t interrupt, uint8_t index = 0) {
    return index == ENCODER_COUNT || (ENCODERS[index].kind == encoder_kind::quadrature &&
                                      (get_interrupt_number(ENCODERS[index].pin_a) == interrupt ||
                                       get_interrupt_number(ENCODERS[index].pin_b) == interrupt))
               ? index
               : find_encoder(interrupt, index + 1);
}

template <uint8_t index> static inline __attribute__((always_inline)) void count_edge() {
    constexpr int pin_a = ENCODERS[index].pin_a;
    constexpr int pin_b = ENCODERS[index].pin_b;
    decode_quadrature(counters[index], READ_INTERRUPT_PIN(pin_a), READ_INTERRUPT_PIN(pin_b));
}

template <> inline void count_edge<ENCODER_COUNT>() {}

/* Without no_icf, GCC makes one of an encoder's two equal handlers call the other. The return from that enables
 * interrupts too early, so the handlers nest until the stack overflows. */
#define DEFINE_EDGE_HANDLER(number) \
    ISR(INT##number##_vect, __attribute__((no_icf))) { count_edge<find_encoder(number)>(); }

DEFINE_EDGE_HANDLER(0)
DEFINE_EDGE_HANDLER(1)
#ifdef INT5_vect
DEFINE_EDGE_HANDLER(2)
DEFINE_EDGE_HANDLER(3)
DEFINE_EDGE_HANDLER(4)
DEFINE_EDGE_HANDLER(5)
#endif

/* One handler makes the pulse and counts it, so the count is right even if the handler is late. */
ISR(TIMER1_COMPA_vect) {
    uint16_t phase = step_phase + step_phase_increment;
    step_phase = phase & (STEP_PHASE - 1);
    if (phase < STEP_PHASE) return;
    if (STEP_COUNT_MASK) counters[0].count += step_direction;
    volatile uint8_t *toggle_register = step_toggle_register;
    uint8_t mask = step_pin_mask;
    *toggle_register = mask;
    __builtin_avr_delay_cycles(STEP_PULSE_CYCLES);
    *toggle_register = mask;
}

/* The hardware watchdog would leave an old Mega bootloader in a loop of resets. */
ISR(TIMER0_COMPA_vect) {
    if (pass_ticks < HANG_TICKS) pass_ticks++;
    if (pass_ticks == HANG_TICKS) drive_switch_off();
}

template <uint8_t index = 0> static void start_encoders() {
    if (ENCODERS[index].kind == encoder_kind::quadrature) {
        count_edge<index>();
        EIMSK |= _BV(get_interrupt_number(ENCODERS[index].pin_a)) | _BV(get_interrupt_number(ENCODERS[index].pin_b));
    }
    start_encoders<index + 1>();
}

template <> void start_encoders<ENCODER_COUNT>() {}

void board_start() {
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) {
        /* Each external interrupt is for any change. */
        EICRA = 0x55;
#ifdef EICRB
        EICRB = 0x55;
#endif
        start_encoders();
        TCCR1B = 0;
        TCNT1 = 0;
        if (IS_STEPPER) {
            /* Writing to a port's input register toggles its output. */
            step_toggle_register = portInputRegister(digitalPinToPort(DRIVE_PIN));
            step_pin_mask = digitalPinToBitMask(DRIVE_PIN);
            TCCR1A = 0;
            TCCR1B = _BV(WGM12) | _BV(CS10);
            OCR1A = MAX_TICK_CYCLES;
            TIMSK1 = _BV(OCIE1A);
        } else {
            TCCR1A = _BV(COM1A1) | _BV(WGM11);
            TCCR1B = _BV(WGM13) | _BV(CS10);
            ICR1 = PWM_TOP;
        }
        OCR0A = 128;
        TIMSK0 |= _BV(OCIE0A);
    }
}

uint16_t board_read_counter(uint8_t index) {
    uint16_t count;
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) { count = counters[index].count; }
    return count;
}

void board_set_step_rate(float steps_per_second) {
    uint32_t cycles = MAX_TICK_CYCLES;
    uint16_t increment = 0;
    if (steps_per_second >= 1) {
        cycles = lroundf(F_CPU / steps_per_second);
        for (increment = STEP_PHASE; cycles > MAX_TICK_CYCLES; increment /= 2) cycles /= 2;
    }
    uint16_t top = (cycles < MIN_STEP_CYCLES ? MIN_STEP_CYCLES : cycles) - 1;
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) {
        step_phase_increment = increment;
        OCR1A = top;
        /* Beyond its new top, the timer would run on to 65535. A write to it blocks the match of the next cycle. */
        if (TCNT1 > top) TCNT1 = top - 2;
    }
}

void board_reverse_steps() {
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) {
        step_direction = -step_direction;
        step_phase = STEP_PHASE - 1 - step_phase;
    }
}

void board_set_duty_cycle(float duty_cycle) {
    uint16_t compare_value = lroundf(duty_cycle * PWM_TOP);
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) { OCR1A = compare_value; }
}

bool board_poll() {
    bool has_hung;
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) {
        has_hung = pass_ticks == HANG_TICKS;
        pass_ticks = 0;
    }
    return has_hung;
}

#endif
