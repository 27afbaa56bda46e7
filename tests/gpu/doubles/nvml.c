/* NVIDIA's management library, which UCX links, as on a machine where it finds no driver. */
const char *nvmlErrorString(void) { return "the driver is not loaded"; }
int nvmlInit_v2(void) { return 9; }
