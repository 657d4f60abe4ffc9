# For arduino-mk. Build and flash with: make upload MONITOR_PORT=/dev/ttyACM0
BOARD_TAG = mega
BOARD_SUB = atmega2560
ARDUINO_LIBS = Wire
# Debian 12 has a compiler that lacks this macro in C++, and a core that needs it.
CPPFLAGS += -DDECIMAL_DIG=__DECIMAL_DIG__
include /usr/share/arduino/Arduino.mk
