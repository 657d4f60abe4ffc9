/* A 16 MHz Mega under libsimavr, with encoders, a stepper driver and an AS5600 on the sketch's default pins. */
#include <stdlib.h>
#include <string.h>

#include <simavr/avr_extint.h>
#include <simavr/avr_ioport.h>
#include <simavr/avr_twi.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_elf.h>

#define ENCODER_COUNT 3
#define AS5600_ADDRESS 0x36
#define AS5600_RAW_ANGLE_REGISTER 0x0C
/* A real ATmega2560 takes this long to enter a handler, and simavr no time. */
#define INTERRUPT_ENTRY_CYCLES 5
#define VECTOR_TABLE_BYTES (57 * 4)

/* `Signals` in mega.py has the same layout. */
struct {
    int64_t cycle;
    int64_t step_count;
    int64_t min_pulse_cycles;
    int64_t min_setup_cycles;
    int64_t interrupt_cycles;
    int64_t pass_count;
    int64_t min_pass_cycles; /* Without its interrupts. */
    int64_t min_stack_pointer;
    int64_t as5600_angle; /* The sensor does not answer if this is negative. */
    int64_t output_length;
    uint8_t output[4096];
    uint8_t *data;
    uint8_t *flash;
} signals;

/* Arduino pins 2 and 3, 18 and 19, and 20 and 21. */
static const struct { char port; int bit_a, bit_b; } encoder_pins[] = {{'E', 4, 5}, {'D', 3, 2}, {'D', 1, 0}};

static avr_t *avr;
static struct {
    uint32_t pass_address;
    int64_t pass_start, direction_cycle, pulse_cycle;
    int64_t counts[ENCODER_COUNT];
    int direction_level, step_level, register_index;
    uint8_t input_masks[12], input_levels[12];
} state;

static void lower_minimum(int64_t *minimum, int64_t value) {
    if (value < *minimum) *minimum = value;
}

static avr_irq_t *get_pin(char port, int bit) { return avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ(port), bit); }

void set_input(char port, int bit, int level) {
    int index = port - 'A';
    state.input_masks[index] |= 1 << bit;
    state.input_levels[index] = (state.input_levels[index] & ~(1 << bit)) | level << bit;
    /* Without this, each write to the port would restore the level of the pull-up. */
    avr_ioport_external_t external = {port, state.input_masks[index], state.input_levels[index]};
    avr_ioctl(avr, AVR_IOCTL_IOPORT_SET_EXTERNAL(port), &external);
    avr_raise_irq(get_pin(port, bit), level);
}

static void write_encoder(int index) {
    int position = state.counts[index] & 3;
    set_input(encoder_pins[index].port, encoder_pins[index].bit_a, position == 1 || position == 2);
    set_input(encoder_pins[index].port, encoder_pins[index].bit_b, position >= 2);
}

static void handle_direction(avr_irq_t *irq, uint32_t level, void *argument) {
    if ((level & 1) != state.direction_level) state.direction_cycle = avr->cycle;
    state.direction_level = level & 1;
}

static void handle_step(avr_irq_t *irq, uint32_t level, void *argument) {
    if ((level & 1) == state.step_level) return;
    state.step_level = level & 1;
    if (state.step_level) {
        signals.step_count += state.direction_level ? 1 : -1;
        state.pulse_cycle = avr->cycle;
        lower_minimum(&signals.min_setup_cycles, avr->cycle - state.direction_cycle);
    } else {
        lower_minimum(&signals.min_pulse_cycles, avr->cycle - state.pulse_cycle);
    }
}

static void handle_serial_byte(avr_irq_t *irq, uint32_t byte, void *argument) {
    if (signals.output_length < (int64_t)sizeof signals.output) signals.output[signals.output_length++] = byte;
}

static void handle_i2c_message(avr_irq_t *irq, uint32_t value, void *argument) {
    avr_twi_msg_irq_t message = {.u.v = value};
    uint8_t address = message.u.twi.addr;
    if (address >> 1 != AS5600_ADDRESS || signals.as5600_angle < 0 || message.u.twi.msg & TWI_COND_STOP) return;
    avr_irq_t *input = avr_io_getirq(avr, AVR_IOCTL_TWI_GETIRQ(0), TWI_IRQ_INPUT);
    if (message.u.twi.msg & TWI_COND_WRITE) state.register_index = message.u.twi.data;
    if (message.u.twi.msg & TWI_COND_READ) {
        int offset = state.register_index++ - AS5600_RAW_ANGLE_REGISTER;
        uint8_t byte = offset == 0 ? signals.as5600_angle >> 8 : offset == 1 ? signals.as5600_angle : 0;
        avr_raise_irq(input, avr_twi_irq_msg(TWI_COND_READ, address, byte));
    } else {
        avr_raise_irq(input, avr_twi_irq_msg(TWI_COND_ACK, address, 1));
    }
}

/* The main loop executes the instruction at `pass_address` once in each pass. Returns 0 on success. */
int open_board(const char *image_path, uint32_t pass_address) {
    elf_firmware_t firmware = {0};
    if (elf_read_firmware(image_path, &firmware) != 0) return 1;
    avr = avr_make_mcu_by_name("atmega2560");
    avr_init(avr);
    avr_load_firmware(avr, &firmware);
    avr->frequency = 16000000;
    memset(&state, 0, sizeof state);
    memset(&signals, 0, sizeof signals);
    state.pass_address = pass_address;
    signals.min_pulse_cycles = signals.min_setup_cycles = signals.min_pass_cycles = INT64_MAX;
    signals.min_stack_pointer = avr->ramend;
    signals.data = avr->data;
    signals.flash = avr->flash;
    /* By default, simavr polls each low interrupt pin in every cycle, which is slow. */
    for (int number = 0; number < 2 * ENCODER_COUNT; number++) avr_extint_set_strict_lvl_trig(avr, number, 0);
    /* By default, the port also prints its bytes, and sleeps when it is polled. */
    uint32_t flags = 0;
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &flags);
    avr_irq_register_notify(avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), UART_IRQ_OUTPUT), handle_serial_byte, NULL);
    avr_irq_register_notify(avr_io_getirq(avr, AVR_IOCTL_TWI_GETIRQ(0), TWI_IRQ_OUTPUT), handle_i2c_message, NULL);
    /* Arduino pins 11 and 8. */
    avr_irq_register_notify(get_pin('B', 5), handle_step, NULL);
    avr_irq_register_notify(get_pin('H', 5), handle_direction, NULL);
    for (int index = 0; index < ENCODER_COUNT; index++) write_encoder(index);
    return 0;
}

void send_bytes(const uint8_t *bytes, int length) {
    avr_irq_t *input = avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), UART_IRQ_INPUT);
    for (int i = 0; i < length; i++) avr_raise_irq(input, bytes[i]);
}

/* Returns 0 unless the processor has crashed. */
static int run_instruction(void) {
    int64_t start = avr->cycle;
    int is_in_handler = avr->interrupts.running_ptr;
    if (avr->pc == state.pass_address && !is_in_handler) {
        int64_t main_cycles = start - signals.interrupt_cycles;
        if (signals.pass_count++ > 0) lower_minimum(&signals.min_pass_cycles, main_cycles - state.pass_start);
        state.pass_start = main_cycles;
    }
    if (avr->pc > 0 && avr->pc < VECTOR_TABLE_BYTES) avr->cycle += INTERRUPT_ENTRY_CYCLES;
    int run_state = avr_run(avr);
    if (is_in_handler) {
        signals.interrupt_cycles += avr->cycle - start;
        lower_minimum(&signals.min_stack_pointer, avr->data[R_SPL] | avr->data[R_SPH] << 8);
    }
    return run_state != cpu_Running;
}

/* Runs for `cycle_count`, while each encoder moves to its element of `targets` evenly. Returns 0 on success. */
int run_cycles(int64_t cycle_count, const int64_t *targets) {
    int64_t start = signals.cycle;
    int64_t edge_counts[ENCODER_COUNT];
    for (int index = 0; index < ENCODER_COUNT; index++) {
        edge_counts[index] = llabs(targets[index] - state.counts[index]);
    }
    signals.cycle += cycle_count;
    for (;;) {
        int next_index = -1;
        int64_t next_cycle = signals.cycle;
        for (int index = 0; index < ENCODER_COUNT; index++) {
            int64_t remaining_count = llabs(targets[index] - state.counts[index]);
            if (remaining_count == 0) continue;
            int64_t cycle = start + cycle_count * (edge_counts[index] - remaining_count) / edge_counts[index];
            if (cycle < next_cycle) {
                next_index = index;
                next_cycle = cycle;
            }
        }
        while ((int64_t)avr->cycle < next_cycle) {
            if (run_instruction() != 0) return 1;
        }
        if (next_index < 0) return 0;
        state.counts[next_index] += targets[next_index] > state.counts[next_index] ? 1 : -1;
        write_encoder(next_index);
    }
}
