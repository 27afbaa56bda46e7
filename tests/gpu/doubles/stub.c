/* The toolkit's stub of libcuda, which programs link against and whose every call fails. */
enum { STUB_LIBRARY = 34 };

int cuDriverGetVersion(int *version) { return *version = 0, STUB_LIBRARY; }
int cuInit(void) { return STUB_LIBRARY; }
int cuGetErrorName(void) { return STUB_LIBRARY; }
int cuGetErrorString(void) { return STUB_LIBRARY; }
