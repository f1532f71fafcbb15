// NVML, with fixed readings and one Xid error, for the test that follows them to `ddpctl workers`.

#include <cstdint>
#include <cstring>

namespace {

constexpr int kNotFound = 6;
constexpr int kTimeout = 10;

int device = 0;
bool xid_pending = false;

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, void** handle) {
  *handle = &device;
  return std::strlen(uuid) == 40 && std::strncmp(uuid, "GPU-", 4) == 0 ? 0 : kNotFound;
}

int nvmlDeviceGetMemoryInfo(void* /*handle*/, uint64_t* total_free_used) {
  const uint64_t readings[] = {80'000'000'000, 78'000'000'000, 2'000'000'000};
  std::memcpy(total_free_used, readings, sizeof readings);
  return 0;
}

int nvmlDeviceGetUtilizationRates(void* /*handle*/, unsigned* gpu_and_memory) {
  gpu_and_memory[0] = 97;
  gpu_and_memory[1] = 40;
  return 0;
}

int nvmlDeviceGetTemperature(void* /*handle*/, int sensor, unsigned* celsius) {
  *celsius = 61;
  return sensor == 0 ? 0 : kNotFound;
}

int nvmlDeviceGetTotalEccErrors(void* /*handle*/, int uncorrected, int /*counter*/,
                                uint64_t* count) {
  *count = uncorrected == 1 ? 2 : 500;
  return 0;
}

int nvmlEventSetCreate(void** set) {
  *set = &xid_pending;
  return 0;
}

int nvmlDeviceRegisterEvents(void* /*handle*/, uint64_t types, void* /*set*/) {
  xid_pending = (types & 8) != 0;
  return 0;
}

int nvmlEventSetWait_v2(void* /*set*/, uint64_t* device_type_data, unsigned /*milliseconds*/) {
  if (!xid_pending) return kTimeout;
  xid_pending = false;
  device_type_data[1] = 8;
  device_type_data[2] = 79;
  return 0;
}

}  // extern "C"
