#include <polyrail/plugin.h>
